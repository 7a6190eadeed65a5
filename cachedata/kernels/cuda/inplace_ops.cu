// All consecutive in-place ops of a batch in one CUDA kernel. A block takes one image through those that it drew.
//
// A block for each image is what lets an op measure the whole image, or read pixels that it will overwrite,
// with nothing but block barriers. inplace_ops.py defines ELEMENT.
// Products and sums are not fused unless the code says so, since it follows the libraries' rounding.

typedef long long Long;

enum { PIL, V1, V2, OPENCV };  // inplace_ops.Backend
enum { COLOUR, WARP, BLUR, SHARPEN, PATCH, BOX_BLUR, LOOKUP, WARP_AFFINE, SHIFT_HSV, BLEND, ELASTIC };  // `_TYPES` in inplace_ops.py
enum { UINT8, FLOAT32, INT16, INT32, INT64 };
enum { MOST_THREADS = 512 };

struct Arguments {  // In the order in which inplace_ops.py passes them.
    const char *params;
    void *images, *scratch;
    Long offsets, sizes, ops;  // Byte offsets into `params`.
    Long count, channels, op_count, scratch_itemsize;
};

struct InPlaceOp {
    Long type;
    Long chosen, numbers, constants;  // Byte offsets into `params`.
    Long row_bytes;                   // Of one sample's numbers.
    Long settings[5];                 // Each type of op says what they mean.
};

// Indices within one image are ints: inplace_ops.py leaves larger images to the torch ops.
template <typename T>
struct Image {
    T *pixels;
    void *scratch;
    int height, width, area, channels;
};

template <typename T> constexpr bool IS_BYTE = sizeof(T) == 1;
template <typename T> constexpr bool IS_MASK = sizeof(T) > 1 && T(0.5) == 0;
template <typename T> constexpr float WHITE = IS_BYTE<T> ? 255 : 1;

#define EACH_INDEX(i, count) for (int i = threadIdx.x; i < (count); i += blockDim.x)
#define UNROLLED _Pragma("unroll")

// Keeps NaN, as torch does.
__device__ float clamp(float value, float low, float high) { return value < low ? low : value > high ? high : value; }

// Bytes are truncated, and wrap around.
template <typename T>
__device__ T stored(float value) { return IS_BYTE<T> ? (T)(int)value : (T)value; }

// Returns a copy of the pixels, from which an op can read while it overwrites them.
template <typename T>
__device__ const T *copy_to_scratch(Image<T> image) {
    struct alignas(16) Chunk { unsigned words[4]; };
    const int count = image.channels * image.area, each = sizeof(Chunk) / sizeof(T);
    const int chunks = ((Long)image.pixels | (Long)image.scratch) % sizeof(Chunk) ? 0 : count / each;
    T *copy = (T *)image.scratch;
    EACH_INDEX(i, chunks) ((Chunk *)copy)[i] = ((const Chunk *)image.pixels)[i];
    EACH_INDEX(i, count - chunks * each) copy[chunks * each + i] = image.pixels[chunks * each + i];
    __syncthreads();
    return copy;
}

#include "colour.cuh"
#include "patch.cuh"
#include "stencil.cuh"
#include "warp.cuh"
#include "opencv.cuh"
#include "blend.cuh"
#include "elastic.cuh"

template <typename T>
__device__ void apply_ops(const Arguments &a) {
    const Long sample = blockIdx.x, offset = ((const Long *)(a.params + a.offsets))[sample];
    const Long *sizes = (const Long *)(a.params + a.sizes);
    const int height = sizes[sample], width = sizes[a.count + sample];
    if (height == 0 || width == 0) return;
    const Image<T> image = {
        (T *)a.images + offset, (char *)a.scratch + offset * a.scratch_itemsize,
        height, width, height * width, (int)a.channels,
    };
    for (int n = 0; n < a.op_count; n++) {
        const InPlaceOp &op = ((const InPlaceOp *)(a.params + a.ops))[n];
        if (!a.params[op.chosen + sample]) continue;
        const double *numbers = (const double *)(a.params + op.numbers + sample * op.row_bytes);
        const double *constants = (const double *)(a.params + op.constants);
        if (op.type == WARP) warp(image, op, numbers, constants);
        if (op.type == WARP_AFFINE) warp_affine(image, op, numbers, constants);
        if (op.type == ELASTIC) elastic(image, op, numbers, constants);
        if constexpr (!IS_MASK<T>) {
            if (op.type == BLEND) blend_groups(image, op, numbers);
            if (op.type == COLOUR) colour(image, op, numbers);
            if (op.type == BLUR) blur(image, op, (const float *)numbers);
            if (op.type == SHARPEN) sharpen(image, op, numbers[0]);
            if (op.type == PATCH) patch(image, op, numbers, constants);
        }
        if constexpr (IS_BYTE<T>) {
            if (op.type == BOX_BLUR) box_blur(image, (const Long *)numbers);
            if (op.type == SHIFT_HSV) shift_hsv(image, numbers);
            if (op.type == LOOKUP) lookup(image, (const unsigned char *)numbers);
        }
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1) inplace_ops(const Arguments a) {
    if (ELEMENT == UINT8) apply_ops<unsigned char>(a);
    if (ELEMENT == FLOAT32) apply_ops<float>(a);
    if (ELEMENT == INT16) apply_ops<short>(a);
    if (ELEMENT == INT32) apply_ops<int>(a);
    if (ELEMENT == INT64) apply_ops<Long>(a);
}
