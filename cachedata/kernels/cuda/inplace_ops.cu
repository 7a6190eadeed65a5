// All consecutive edits of a batch in one CUDA kernel. A block takes one image through the edits that it drew.
//
// A block for each image is what lets an edit measure the whole image, or read pixels that it will overwrite,
// with nothing but block barriers. inplace_ops.py defines ELEMENT.
// Products and sums are not fused unless the code says so, since it follows the libraries' rounding.

typedef long long Long;

enum { PIL, V1, V2 };                         // edits.Backend
enum { COLOUR, WARP, BLUR, SHARPEN, PATCH };  // The order of `_KINDS` in inplace_ops.py.
enum { UINT8, FLOAT32, INT16, INT32, INT64 };
enum { MOST_THREADS = 512 };

struct Arguments {  // In the order in which inplace_ops.py passes them.
    const char *cargo;
    void *images, *scratch;
    Long offsets, sizes, edits;  // Byte offsets into the cargo.
    Long count, channels, edit_count, scratch_itemsize;
};

struct Edit {
    Long kind;
    Long chosen, numbers, constants;  // Byte offsets into the cargo.
    Long row_bytes;                   // Of one sample's numbers.
    Long settings[5];                 // Each kind says what they mean.
};

// Places within one image are ints: inplace_ops.py leaves larger images to the torch ops.
template <typename T>
struct Image {
    T *pixels;
    void *scratch;
    int height, width, area, channels;
};

template <typename T> constexpr bool IS_BYTE = sizeof(T) == 1;
template <typename T> constexpr bool IS_MASK = sizeof(T) > 1 && T(0.5) == 0;
template <typename T> constexpr float WHITE = IS_BYTE<T> ? 255 : 1;

#define EACH_PLACE(i, count) for (int i = threadIdx.x; i < (count); i += blockDim.x)
#define UNROLLED _Pragma("unroll")

// Keeps NaN, as torch does.
__device__ float clamp(float value, float low, float high) { return value < low ? low : value > high ? high : value; }

// Bytes are truncated, and wrap around.
template <typename T>
__device__ T stored(float value) { return IS_BYTE<T> ? (T)(int)value : (T)value; }

// Returns a copy of the pixels, from which an edit can read while it overwrites them.
template <typename T>
__device__ const T *copy_to_scratch(Image<T> image) {
    struct alignas(16) Chunk { unsigned words[4]; };
    const int count = image.channels * image.area, each = sizeof(Chunk) / sizeof(T);
    const int chunks = ((Long)image.pixels | (Long)image.scratch) % sizeof(Chunk) ? 0 : count / each;
    T *copy = (T *)image.scratch;
    EACH_PLACE(i, chunks) ((Chunk *)copy)[i] = ((const Chunk *)image.pixels)[i];
    EACH_PLACE(i, count - chunks * each) copy[chunks * each + i] = image.pixels[chunks * each + i];
    __syncthreads();
    return copy;
}

#include "colour.cuh"
#include "patch.cuh"
#include "stencil.cuh"
#include "warp.cuh"

template <typename T>
__device__ void edit_image(const Arguments &a) {
    const Long sample = blockIdx.x, offset = ((const Long *)(a.cargo + a.offsets))[sample];
    const Long *sizes = (const Long *)(a.cargo + a.sizes);
    const int height = sizes[sample], width = sizes[a.count + sample];
    if (height == 0 || width == 0) return;
    const Image<T> image = {
        (T *)a.images + offset, (char *)a.scratch + offset * a.scratch_itemsize,
        height, width, height * width, (int)a.channels,
    };
    for (int n = 0; n < a.edit_count; n++) {
        const Edit &edit = ((const Edit *)(a.cargo + a.edits))[n];
        if (!a.cargo[edit.chosen + sample]) continue;
        const double *numbers = (const double *)(a.cargo + edit.numbers + sample * edit.row_bytes);
        const double *constants = (const double *)(a.cargo + edit.constants);
        if (edit.kind == WARP) warp(image, edit, numbers, constants);
        if constexpr (!IS_MASK<T>) {
            if (edit.kind == COLOUR) colour(image, edit, numbers);
            if (edit.kind == BLUR) blur(image, edit, (const float *)numbers);
            if (edit.kind == SHARPEN) sharpen(image, edit, numbers[0]);
            if (edit.kind == PATCH) patch(image, edit, numbers, constants);
        }
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) inplace_ops(const Arguments a) {
    if (ELEMENT == UINT8) edit_image<unsigned char>(a);
    if (ELEMENT == FLOAT32) edit_image<float>(a);
    if (ELEMENT == INT16) edit_image<short>(a);
    if (ELEMENT == INT32) edit_image<int>(a);
    if (ELEMENT == INT64) edit_image<Long>(a);
}
