// A whole window in one CUDA kernel: a thread makes a few pixels of one output column, and finishes them.
//
// windows.py defines the names in capitals that are not defined here. The kernel is compiled for each
// combination that is used, which takes most branches out of its loops. Threads share nothing.

typedef long long Long;

enum {  // primitives.Filter
    NO_FILTER, NEAREST_PIL, NEAREST_FLOOR, NEAREST_EXACT, BILINEAR, BICUBIC, LANCZOS, BOX, HAMMING, OPENCV_NEAREST,
};
enum { NO_BORDER, CONSTANT, EDGE, REFLECT, SYMMETRIC };  // primitives.Border
enum { TABLE, FORMULA, CAST };                           // windows.Finishing
enum { CHANNELS_AT_ONCE = 4 };

#define BLENDS (FILTER >= BILINEAR && FILTER != OPENCV_NEAREST)
#define TABULATED (FILTER == BOX || FILTER > OPENCV_NEAREST)

struct Arguments {  // In the order in which windows.py passes them.
    const char *params;
    const void *source;
    void *out;
    // Byte offsets into `params`. `finish` is [channels, 256] outputs or [channels, 4] terms.
    // `listed` is what `neighbours` or `tabulated` in taps.py returns.
    Long geometry, offsets, sizes, out_offsets, finish, fill, listed;
    Long listed_line_bytes, listed_columns, count, blocks_per_image;
};

// Indices within one image are ints: windows.py leaves larger images to the torch ops.
struct Axis {
    int start, extent, scaled, origin, step, size;
    const char *listed;
    int listed_columns;
};

// Distances are whole numbers, in units of 1 / (2 * scaled) source pixels, as in reference/resample.py.
// If the filter is TABULATED, they are indices into `weights`.
struct Taps {
    int low, high, distance, pixel;
    float per_unit;
    const float *weights;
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

__device__ const Long *numbers_at(const Arguments &a, Long offset) { return (const Long *)(a.params + offset); }

__device__ Axis axis_of(const Arguments &a, int axis, Long image) {
    const Long line = axis * a.count + image, apart = 2 * a.count, *numbers = numbers_at(a, a.geometry) + line;
    return {(int)numbers[0],         (int)numbers[apart],     (int)numbers[2 * apart],
            (int)numbers[3 * apart], (int)numbers[4 * apart], (int)numbers[5 * apart],
            a.params + a.listed + line * a.listed_line_bytes, (int)a.listed_columns};
}

// An output's source pixel within the box, or -1 for the fill.
__device__ int locate(Axis axis, int output) {
    int at = axis.origin + axis.step * output;
    if (FILTER == NEAREST_PIL || FILTER == OPENCV_NEAREST) return min((int)((const Long *)axis.listed)[at], axis.extent - 1);
    if (FILTER != NO_FILTER) {
        const float centre = FILTER == NEAREST_EXACT ? 0.5f : 0;
        return min((int)((at + centre) * ((float)axis.extent / axis.scaled)), axis.extent - 1);
    }
    if (BORDER == NO_BORDER || (at >= 0 && at < axis.extent)) return at;
    if (BORDER == CONSTANT) return -1;
    if (BORDER == EDGE) return at < 0 ? 0 : axis.extent - 1;
    int repeats_edge = BORDER == SYMMETRIC, period = max(2 * (axis.extent - 1 + repeats_edge), 1);
    at = (at % period + period) % period;
    return min(at, period - repeats_edge - at);
}

__device__ Taps taps_of(Axis axis, int output) {
    if (TABULATED) {
        const float *row = (const float *)axis.listed + (Long)output * axis.listed_columns;
        return {(int)row[0], (int)(row[0] + row[1]), 0, 1, 0, row + 2};
    }
    int pixel = 2 * axis.scaled, unit = 2 * max(axis.extent, axis.scaled);
    int reach = axis.extent == axis.scaled ? axis.scaled : FILTER == LANCZOS ? 3 * unit : FILTER == BICUBIC ? 2 * unit : unit;
    int centre = (2 * (axis.origin + axis.step * output) + 1) * axis.extent + axis.scaled;
    int low = (unsigned)max(centre - reach, 0) / pixel;
    int high = min((int)((unsigned)(centre + reach) / pixel), axis.extent);
    return {low, high, (low + 1) * pixel - centre, pixel, 1.0f / unit, nullptr};
}

__device__ float weight_at(int distance, const Taps &taps) {
    if (TABULATED) return taps.weights[distance];
    float x = fabsf(distance * taps.per_unit);
    if (FILTER == BILINEAR) return 1 - x;
    if (FILTER != BICUBIC) {  // Constant factors are left out, since the weights are divided by their sum.
        x = fmaxf(x, 1e-9f);
        return sinpif(x) / x * (FILTER == HAMMING ? 0.54f + 0.46f * cospif(x) : sinpif(x / 3) / x);
    }
    return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : ((2.5f - 0.5f * x) * x - 4) * x + 2;
}

#define EACH_TAP(taps, at, away) \
    _Pragma("unroll 1") for (int at = taps.low, away = taps.distance; at < taps.high; at++, away += taps.pixel)
#define EACH_CHANNEL \
    _Pragma("unroll") for (int k = 0, c = first; k < CHANNELS_AT_ONCE; k++, c++) if (c < CHANNELS)

__device__ void put(void *out, int at, const void *values, int index) {
    if (OUT_BYTES == 4) ((unsigned *)out)[at] = ((const unsigned *)values)[index];
    else if (OUT_BYTES == 2) ((unsigned short *)out)[at] = ((const unsigned short *)values)[index];
    else if (OUT_BYTES == 1) ((unsigned char *)out)[at] = ((const unsigned char *)values)[index];
    else ((Long *)out)[at] = ((const Long *)values)[index];
}

template <typename Value>
__device__ void finish(void *out, int at, const void *table, int channel, Value given) {
    if (FINISHING == CAST) {
        if (OUT_BYTES == 1) ((unsigned char *)out)[at] = (Long)given;
        else if (OUT_BYTES == 2) ((short *)out)[at] = (Long)given;
        else if (OUT_BYTES == 4) ((int *)out)[at] = (Long)given;
        else ((Long *)out)[at] = given;
        return;
    }
    float value = given;
    if (FINISHING == TABLE) {
        const int level = !BLENDS ? (int)given : (int)(fminf(fmaxf(value, 0), 255) + 0.5f);
        return put(out, at, table, 256 * channel + level);
    }
    const float *terms = (const float *)table + 4 * channel;
    value = (value - terms[2]) / terms[3];
    if (OUT_BYTES == 4) ((float *)out)[at] = value;
    else ((unsigned short *)out)[at] = TO_BFLOAT16 ? to_bfloat16(value) : to_float16(value);
}

template <typename Source>
__device__ void window_of(const Arguments &a, int first) {
    const unsigned blocks = a.blocks_per_image, image = blockIdx.x / blocks;
    const Axis rows = axis_of(a, 0, image), columns = axis_of(a, 1, image);
    const Long *sizes = numbers_at(a, a.sizes);
    const void *table = a.params + a.finish;
    const int pixel_stride = SOURCE_PLANAR ? 1 : CHANNELS, stride = sizes[a.count + image] * pixel_stride;
    const int plane = SOURCE_PLANAR ? sizes[image] * stride : 1;
    const int out_stride = OUT_PLANAR ? 1 : CHANNELS, out_plane = OUT_PLANAR ? rows.size * columns.size : 1;
    const Source *box = (const Source *)a.source + numbers_at(a, a.offsets)[image];
    box += rows.start * stride + columns.start * pixel_stride;
    void *out = (char *)a.out + numbers_at(a, a.out_offsets)[image] * OUT_BYTES;
    const unsigned strips = (rows.size + ROWS - 1) / ROWS * columns.size;

    for (unsigned i = blockIdx.x % blocks * blockDim.x + threadIdx.x; i < strips; i += blocks * blockDim.x) {
        const int top = i / columns.size * ROWS, bottom = min(top + ROWS, rows.size), x = i % columns.size;
        if (!BLENDS) {
            const int column = locate(columns, x);
            for (int y = top; y < bottom; y++) {
                const int row = locate(rows, y), to = (y * columns.size + x) * out_stride;
                if (row < 0 || column < 0) {
                    EACH_CHANNEL put(out, to + c * out_plane, a.params + a.fill, c);
                } else {
                    const Source *pixel = box + (row * stride + column * pixel_stride);
                    EACH_CHANNEL finish(out, to + c * out_plane, table, c, pixel[c * plane]);
                }
            }
            continue;
        }
        const Taps across = taps_of(columns, x);
        float across_total = 0;
        EACH_TAP(across, column, aside) across_total += weight_at(aside, across);
        for (int y = top; y < bottom; y++) {
            const Taps down = taps_of(rows, y);
            float sums[CHANNELS_AT_ONCE] = {0, 0, 0, 0}, down_total = 0;
            EACH_TAP(down, row, below) {
                // A row at a time, so that long sums do not lose their small terms.
                float line[CHANNELS_AT_ONCE] = {0, 0, 0, 0};
                const Source *pixel = box + (row * stride + across.low * pixel_stride);
                EACH_TAP(across, column, aside) {
                    const float weight = weight_at(aside, across);
                    EACH_CHANNEL line[k] += weight * pixel[c * plane];
                    pixel += pixel_stride;
                }
                const float weight = weight_at(below, down);
                EACH_CHANNEL sums[k] += weight * line[k];
                down_total += weight;
            }
            const float scale = 1 / (down_total * across_total);
            const int to = (y * columns.size + x) * out_stride;
            EACH_CHANNEL finish(out, to + c * out_plane, table, c, sums[k] * scale);
        }
    }
}

extern "C" __global__ void windows(const Arguments a) {
    _Pragma("unroll 1") for (int first = 0; first < CHANNELS; first += CHANNELS_AT_ONCE) {
        if (FINISHING == FORMULA) window_of<float>(a, first);
        else if (SOURCE_BYTES == 1) window_of<unsigned char>(a, first);
        else if (SOURCE_BYTES == 2) window_of<short>(a, first);
        else if (SOURCE_BYTES == 4) window_of<int>(a, first);
        else window_of<Long>(a, first);
    }
}
