// A whole window in one CUDA kernel: a thread reads the source pixels of an output pixel, and finishes it.
//
// It includes no header, so NVRTC compiles it with no toolkit installed. Threads share nothing, so the tests
// can also run it as plain C++.

typedef long long Long;

enum { NO_FILTER = 0, BICUBIC = 5 };                 // primitives.Filter
enum { CONSTANT = 1, REFLECT = 3, SYMMETRIC = 4 };   // primitives.Border
enum { MOST_CHANNELS = 4 };

struct Arguments {  // In the order in which cuda.py passes them.
    const void *source;
    void *out;
    const Long *geometry, *offsets, *sizes, *out_offsets;
    const void *finish;  // For a uint8 source, [channels, 256] outputs. For float32, [channels, 4] terms.
    const void *fill;
    Long count, blocks_per_image, channels, source_planar, out_planar, filter, border, out_bytes, bfloat16;
};

struct Axis {
    int start, extent, scaled, origin, step, size;
};

// Distances are whole numbers, in units of 1 / (2 * scaled) source pixels, as in torch_resample.py.
struct Taps {
    int low, high, pixel, first;
    float per_unit;
};

#ifdef __CUDACC_RTC__
__device__ unsigned short to_float16(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

__device__ unsigned short to_bfloat16(float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

__device__ Axis axis_of(const Arguments &a, int axis, Long image) {
    const Long *numbers = a.geometry + axis * a.count + image;
    Long apart = 2 * a.count;
    return {(int)numbers[0],         (int)numbers[apart],     (int)numbers[2 * apart],
            (int)numbers[3 * apart], (int)numbers[4 * apart], (int)numbers[5 * apart]};
}

// An output's source pixel within the box, or -1 for the fill.
__device__ int locate(Axis axis, int output, int border) {
    int place = axis.origin + axis.step * output;
    if (place >= 0 && place < axis.extent) return place;
    if (border == CONSTANT) return -1;
    if (border != REFLECT && border != SYMMETRIC) return place < 0 ? 0 : axis.extent - 1;
    int repeats_edge = border == SYMMETRIC, period = max(2 * (axis.extent - 1 + repeats_edge), 1);
    place = (place % period + period) % period;
    return min(place, period - repeats_edge - place);
}

__device__ Taps taps_of(Axis axis, int output, bool bicubic) {
    int pixel = 2 * axis.scaled, unit = 2 * max(axis.extent, axis.scaled);
    int reach = axis.extent == axis.scaled ? axis.scaled : bicubic ? 2 * unit : unit;
    Long centre = (2 * (axis.origin + axis.step * output) + 1) * (Long)axis.extent + axis.scaled;
    int low = centre > reach ? (int)((centre - reach) / pixel) : 0;
    int high = min((int)((centre + reach) / pixel), axis.extent);
    return {low, high, pixel, (int)((low + 1) * (Long)pixel - centre), 1.0f / unit};
}

__device__ float weight_of(Taps taps, int place, bool bicubic) {
    float x = fabsf((taps.first + (place - taps.low) * taps.pixel) * taps.per_unit);
    if (!bicubic) return 1 - x;
    return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : ((2.5f - 0.5f * x) * x - 4) * x + 2;
}

__device__ void put(const Arguments &a, Long place, const void *values, int index) {
    if (a.out_bytes == 4) ((unsigned *)a.out)[place] = ((const unsigned *)values)[index];
    else if (a.out_bytes == 2) ((unsigned short *)a.out)[place] = ((const unsigned short *)values)[index];
    else if (a.out_bytes == 1) ((unsigned char *)a.out)[place] = ((const unsigned char *)values)[index];
    else ((Long *)a.out)[place] = ((const Long *)values)[index];
}

template <bool bytes>
__device__ void finish(const Arguments &a, Long place, int channel, float value) {
    if (bytes) return put(a, place, a.finish, 256 * channel + (int)(fminf(fmaxf(value, 0), 255) + 0.5f));
    const float *terms = (const float *)a.finish + 4 * channel;
    value = (value - terms[2]) / terms[3];
    if (a.out_bytes == 4) ((float *)a.out)[place] = value;
    else ((unsigned short *)a.out)[place] = a.bfloat16 ? to_bfloat16(value) : to_float16(value);
}

#define EACH_CHANNEL _Pragma("unroll") for (int c = 0; c < MOST_CHANNELS; c++) if (c < channels)

template <typename Source>
__device__ void window(const Arguments &a) {
    const unsigned blocks = a.blocks_per_image, image = blockIdx.x / blocks;
    const int channels = a.channels, lanes = a.source_planar ? 1 : channels;
    const bool bicubic = a.filter == BICUBIC;
    const Axis rows = axis_of(a, 0, image), columns = axis_of(a, 1, image);
    const unsigned area = (unsigned)rows.size * columns.size;
    const Long stride = a.sizes[a.count + image] * lanes, plane = a.source_planar ? a.sizes[image] * stride : 1;
    const Source *box = (const Source *)a.source + a.offsets[image] + rows.start * stride + columns.start * lanes;
    const Long out_plane = a.out_planar ? area : 1, out_lanes = a.out_planar ? 1 : channels;
    const Long corner = a.out_offsets[image];

    for (unsigned i = blockIdx.x % blocks * blockDim.x + threadIdx.x; i < area; i += blocks * blockDim.x) {
        const int y = i / columns.size, x = i % columns.size;
        const Long to = corner + i * out_lanes;
        float sums[MOST_CHANNELS] = {0, 0, 0, 0};
        if (a.filter == NO_FILTER) {
            const int row = locate(rows, y, a.border), column = locate(columns, x, a.border);
            if (row < 0 || column < 0) {
                EACH_CHANNEL put(a, to + c * out_plane, a.fill, c);
                continue;
            }
            EACH_CHANNEL sums[c] = box[row * stride + column * lanes + c * plane];
        } else {
            const Taps down = taps_of(rows, y, bicubic), across = taps_of(columns, x, bicubic);
            float total = 0;
            for (int row = down.low; row < down.high; row++) {
                // A row at a time, so that long sums do not lose their small terms.
                float line[MOST_CHANNELS] = {0, 0, 0, 0}, line_total = 0;
                for (int column = across.low; column < across.high; column++) {
                    const float weight = weight_of(across, column, bicubic);
                    EACH_CHANNEL line[c] += weight * box[row * stride + column * lanes + c * plane];
                    line_total += weight;
                }
                const float weight = weight_of(down, row, bicubic);
                EACH_CHANNEL sums[c] += weight * line[c];
                total += weight * line_total;
            }
            total = 1 / total;
            EACH_CHANNEL sums[c] *= total;
        }
        EACH_CHANNEL finish<sizeof(Source) == 1>(a, to + c * out_plane, c, sums[c]);
    }
}

extern "C" __global__ void from_uint8(const Arguments a) { window<unsigned char>(a); }
extern "C" __global__ void from_float32(const Arguments a) { window<float>(a); }
