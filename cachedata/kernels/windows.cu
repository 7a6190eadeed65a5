// A whole window in one CUDA kernel: a thread makes a few pixels of one output column, and finishes them.
//
// The names in capitals that are not defined here are the fields of `Settings` in cuda.py. The kernel is
// compiled for each combination that is used, which takes most branches out of its loops.
// It includes no header, so NVRTC needs no toolkit. Threads share nothing, so tests can run it as plain C++.

typedef long long Long;

enum { NO_FILTER = 0, BICUBIC = 5 };                              // primitives.Filter
enum { NO_BORDER = 0, CONSTANT = 1, REFLECT = 3, SYMMETRIC = 4 };  // primitives.Border
enum { MOST_CHANNELS = 4 };

struct Arguments {  // In the order in which cuda.py passes them.
    const void *source;
    void *out;
    const Long *geometry, *offsets, *sizes, *out_offsets;
    const void *finish;  // For a uint8 source, [channels, 256] outputs. For float32, [channels, 4] terms.
    const void *fill;
    Long count, blocks_per_image;
};

// Places within one image are ints: cuda.py leaves larger images to the torch ops.
struct Axis {
    int start, extent, scaled, origin, step, size;
};

// Distances are whole numbers, in units of 1 / (2 * scaled) source pixels, as in torch_resample.py.
struct Taps {
    int low, high, distance, pixel;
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
__device__ int locate(Axis axis, int output) {
    int place = axis.origin + axis.step * output;
    if (BORDER == NO_BORDER || (place >= 0 && place < axis.extent)) return place;
    if (BORDER == CONSTANT) return -1;
    if (BORDER != REFLECT && BORDER != SYMMETRIC) return place < 0 ? 0 : axis.extent - 1;
    int repeats_edge = BORDER == SYMMETRIC, period = max(2 * (axis.extent - 1 + repeats_edge), 1);
    place = (place % period + period) % period;
    return min(place, period - repeats_edge - place);
}

__device__ Taps taps_of(Axis axis, int output) {
    int pixel = 2 * axis.scaled, unit = 2 * max(axis.extent, axis.scaled);
    int reach = axis.extent == axis.scaled ? axis.scaled : FILTER == BICUBIC ? 2 * unit : unit;
    int centre = (2 * (axis.origin + axis.step * output) + 1) * axis.extent + axis.scaled;
    int low = (unsigned)max(centre - reach, 0) / pixel;
    int high = min((int)((unsigned)(centre + reach) / pixel), axis.extent);
    return {low, high, (low + 1) * pixel - centre, pixel, 1.0f / unit};
}

__device__ float weight_at(int distance, float per_unit) {
    float x = fabsf(distance * per_unit);
    if (FILTER != BICUBIC) return 1 - x;
    return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : ((2.5f - 0.5f * x) * x - 4) * x + 2;
}

#define EACH_TAP(taps, place, away) \
    _Pragma("unroll 1") for (int place = taps.low, away = taps.distance; place < taps.high; place++, away += taps.pixel)
#define EACH_CHANNEL _Pragma("unroll") for (int c = 0; c < MOST_CHANNELS; c++) if (c < CHANNELS)

__device__ void put(void *out, int place, const void *values, int index) {
    if (OUT_BYTES == 4) ((unsigned *)out)[place] = ((const unsigned *)values)[index];
    else if (OUT_BYTES == 2) ((unsigned short *)out)[place] = ((const unsigned short *)values)[index];
    else if (OUT_BYTES == 1) ((unsigned char *)out)[place] = ((const unsigned char *)values)[index];
    else ((Long *)out)[place] = ((const Long *)values)[index];
}

__device__ void finish(void *out, int place, const void *table, int channel, float value) {
    if (FROM_BYTES) return put(out, place, table, 256 * channel + (int)(fminf(fmaxf(value, 0), 255) + 0.5f));
    const float *terms = (const float *)table + 4 * channel;
    value = (value - terms[2]) / terms[3];
    if (OUT_BYTES == 4) ((float *)out)[place] = value;
    else ((unsigned short *)out)[place] = TO_BFLOAT16 ? to_bfloat16(value) : to_float16(value);
}

template <typename Source>
__device__ void window_of(const Arguments &a) {
    const unsigned blocks = a.blocks_per_image, image = blockIdx.x / blocks;
    const Axis rows = axis_of(a, 0, image), columns = axis_of(a, 1, image);
    const int lanes = SOURCE_PLANAR ? 1 : CHANNELS, stride = a.sizes[a.count + image] * lanes;
    const int plane = SOURCE_PLANAR ? a.sizes[image] * stride : 1;
    const int out_lanes = OUT_PLANAR ? 1 : CHANNELS, out_plane = OUT_PLANAR ? rows.size * columns.size : 1;
    const Source *box = (const Source *)a.source + a.offsets[image] + rows.start * stride + columns.start * lanes;
    void *out = (char *)a.out + a.out_offsets[image] * OUT_BYTES;
    const unsigned strips = (rows.size + ROWS - 1) / ROWS * columns.size;

    for (unsigned i = blockIdx.x % blocks * blockDim.x + threadIdx.x; i < strips; i += blocks * blockDim.x) {
        const int top = i / columns.size * ROWS, bottom = min(top + ROWS, rows.size), x = i % columns.size;
        if (FILTER == NO_FILTER) {
            const int column = locate(columns, x);
            for (int y = top; y < bottom; y++) {
                const int row = locate(rows, y), to = (y * columns.size + x) * out_lanes;
                if (row < 0 || column < 0) {
                    EACH_CHANNEL put(out, to + c * out_plane, a.fill, c);
                } else {
                    const Source *pixel = box + (row * stride + column * lanes);
                    EACH_CHANNEL finish(out, to + c * out_plane, a.finish, c, pixel[c * plane]);
                }
            }
            continue;
        }
        const Taps across = taps_of(columns, x);
        float across_total = 0;
        EACH_TAP(across, column, aside) across_total += weight_at(aside, across.per_unit);
        for (int y = top; y < bottom; y++) {
            const Taps down = taps_of(rows, y);
            float sums[MOST_CHANNELS] = {0, 0, 0, 0}, down_total = 0;
            EACH_TAP(down, row, below) {
                // A row at a time, so that long sums do not lose their small terms.
                float line[MOST_CHANNELS] = {0, 0, 0, 0};
                const Source *pixel = box + (row * stride + across.low * lanes);
                EACH_TAP(across, column, aside) {
                    const float weight = weight_at(aside, across.per_unit);
                    EACH_CHANNEL line[c] += weight * pixel[c * plane];
                    pixel += lanes;
                }
                const float weight = weight_at(below, down.per_unit);
                EACH_CHANNEL sums[c] += weight * line[c];
                down_total += weight;
            }
            const float scale = 1 / (down_total * across_total);
            const int to = (y * columns.size + x) * out_lanes;
            EACH_CHANNEL finish(out, to + c * out_plane, a.finish, c, sums[c] * scale);
        }
    }
}

extern "C" __global__ void window(const Arguments a) {
    FROM_BYTES ? window_of<unsigned char>(a) : window_of<float>(a);
}
