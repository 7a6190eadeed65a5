// `Colour` and `Lookup`. The settings of `Colour` are the back end, the number of colours and the number of slots.
//
// A thread has the same pixels in every operation, so only measuring needs barriers.

enum { NO_OP, BRIGHTNESS, SATURATION, HUE, GREY, POSTERIZE, SOLARIZE, SOLARIZE_ADD, CONTRAST, AUTOCONTRAST, EQUALIZE };

constexpr float TO_BYTES = 255.999f;

struct Statistics {
    double partials[MOST_THREADS];
    float low[3], high[3];
    int counts[3][256];
    unsigned char tables[3][256];
};

__shared__ Statistics statistics;

// Combines the threads' values in a fixed order, so that a sum is the same in every run. All get the result.
template <typename Combine>
__device__ double reduce(double value, Combine combine) {
    const int reducers = min((int)blockDim.x, 32);
    statistics.partials[threadIdx.x] = value;
    __syncthreads();
    if ((int)threadIdx.x < reducers) {
        _Pragma("unroll 1") for (int i = threadIdx.x + reducers; i < (int)blockDim.x; i += reducers)
            value = combine(value, statistics.partials[i]);
        statistics.partials[threadIdx.x] = value;
    }
    __syncthreads();
    value = statistics.partials[0];
    _Pragma("unroll 1") for (int i = 1; i < reducers; i++) value = combine(value, statistics.partials[i]);
    __syncthreads();
    return value;
}

template <typename T>
__device__ float blend(float value, float other, float share, float rest, int backend) {
    if (backend == PIL) value = other + share * (value - other);
    else value = backend == V2 ? fmaf(rest, other, share * value) : share * value + rest * other;
    return clamp(value, 0, WHITE<T>);
}

template <typename T, int N>
__device__ float grey_of(const float *pixel, int backend) {
    if constexpr (N == 1) return pixel[0];
    else {
        if (backend == OPENCV) return floorf((pixel[0] * 9798 + pixel[1] * 19235 + pixel[2] * 3735) * 0x1p-15f + 0.5f);
        const bool pil = backend == PIL;
        const float red = pixel[0] * (pil ? 19595 / 65536.f : 0.2989f);
        const float green = pil ? 38470 / 65536.f : 0.587f, blue = pil ? 7471 / 65536.f : 0.114f;
        const float grey = backend == V1 ? red + pixel[1] * green + pixel[2] * blue
                                         : fmaf(pixel[2], blue, fmaf(pixel[1], green, red));
        return IS_BYTE<T> ? floorf(pil ? grey + 0.5f : grey) : grey;
    }
}

template <typename T>
__device__ void turn_hue(float *pixel, float turn) {
    const float r = pixel[0], g = pixel[1], b = pixel[2];
    const float high = r != r || g != g || b != b ? r + g + b : fmaxf(fmaxf(r, g), b);
    const float span = high - fminf(fminf(r, g), b);
    const float sector = high == r ? 0 : high == g ? 2 : 4, lean = high == r ? g - b : high == g ? b - r : r - g;
    const float hue = sector + lean / (span > 0 ? span : 1) + 6 * turn;
    UNROLLED for (int c = 0; c < 3; c++) {
        // In sixths of a turn past the point where this channel starts to fall.
        float phase = hue + (5 - 2 * c);
        phase -= 6 * floorf(phase * (1 / 6.f));
        const float fall = 2 - fabsf(phase - 2);
        const float shade = fall > 0 ? clamp(high - span * fminf(fall, 1), 0, WHITE<T>) : high;
        pixel[c] = IS_BYTE<T> ? shade * (float)(255.999 / 255) : shade;
    }
}

// Adds to the hue of PIL's HSV bytes, rounding as `Op.HUE` in inplace_ops.py describes.
__device__ void shift_hue(float *pixel, int shift) {
    const float r = pixel[0], g = pixel[1], b = pixel[2];
    const float high = fmaxf(fmaxf(r, g), b), span = high - fminf(fminf(r, g), b);
    const float sector = high == r ? 0 : high == g ? 2 : 4, lean = high == r ? g - b : high == g ? b - r : r - g;
    const float gap = (span - fabsf(lean)) / fmaxf(span, 1);
    const float sixths = lean >= 0 ? sector + 1 - gap : sector - 1 + gap;
    const int hue = ((int)((sixths / 6 + (sixths < 0)) * 255) + shift) & 255;
    const float chroma = high * floorf(span / fmaxf(high, 1) * 255);
    UNROLLED for (int c = 0; c < 3; c++) {
        // In 510ths of a turn past the point where this channel starts to fall.
        const int phase = (2 * hue + 85 * (5 - 2 * c)) % 510;
        const int fall = min(max(170 - abs(phase - 170), 0), 85);
        pixel[c] = high - floorf(chroma * fall * (float)(1. / (85 * 255)) + 0.5f);
    }
}

template <typename T>
__device__ float stretch(float value, float low, float high, int backend) {
    if (high == low) return clamp(value, 0, WHITE<T>);
    if (backend == PIL) {
        const double scale = 255 / ((double)high - low);
        return (int)(value * scale - low * scale);
    }
    const float span = high - low;
    value -= low;
    return clamp(backend == V1 ? value * (1 / span * WHITE<T>) : value / (span * (1 / WHITE<T>)), 0, WHITE<T>);
}

template <typename T>
__device__ int level_of(float value) { return (int)(IS_BYTE<T> ? value : fminf(fmaxf(value * TO_BYTES, -1e9f), 1e9f)) & 255; }

template <typename T, int N>
__device__ float mean_grey(const T *planes, int area, int backend) {
    double total = 0;
    _Pragma("unroll 4") EACH_INDEX(i, area) {
        float pixel[N];
        UNROLLED for (int c = 0; c < N; c++) pixel[c] = planes[c * area + i];
        total += grey_of<T, N>(pixel, backend);
    }
    const double mean = reduce(total, [](double a, double b) { return a + b; }) / area;
    return backend == PIL ? floor(mean + 0.5) : mean;
}

template <typename T>
__device__ void find_extremes(const T *planes, int area, int colours) {
    const auto least = [](auto a, auto b) { return a < b || a != a ? a : b; };
    _Pragma("unroll 1") for (int c = 0; c < colours; c++) {
        float low = __uint_as_float(0x7F800000), negated = low;
        _Pragma("unroll 4") EACH_INDEX(i, area) {
            const float value = planes[c * area + i];
            low = least(low, value), negated = least(negated, -value);
        }
        low = reduce(low, least), negated = reduce(negated, least);
        if (threadIdx.x == 0) statistics.low[c] = low, statistics.high[c] = -negated;
    }
    __syncthreads();
}

template <typename T>
__device__ void find_equalizers(const T *planes, int area, int colours) {
    EACH_INDEX(i, 256 * colours) statistics.counts[i / 256][i % 256] = 0;
    __syncthreads();
    _Pragma("unroll 1") for (int c = 0; c < colours; c++) {
        _Pragma("unroll 4") EACH_INDEX(i, area) atomicAdd(&statistics.counts[c][level_of<T>(planes[c * area + i])], 1);
    }
    __syncthreads();
    EACH_INDEX(i, 256 * colours) {
        const int *counts = statistics.counts[i / 256], level = i % 256;
        int below = 0, brightest = 0;
        _Pragma("unroll 4") for (int other = 0; other < 256; other++) {
            if (other < level) below += counts[other];
            if (counts[other]) brightest = counts[other];
        }
        const int step = (area - brightest) / 255;
        statistics.tables[i / 256][level] = step ? min((below + step / 2) / step, 255) : level;
    }
    __syncthreads();
}

// Reads a few pixels before it writes any, so that their loads overlap.
template <typename T, int N, int AT_ONCE, typename Change>
__device__ void change_pixels(T *planes, int area, Change change) {
    _Pragma("unroll 1") for (int first = threadIdx.x; first < area; first += AT_ONCE * blockDim.x) {
        float pixels[AT_ONCE][N];
        UNROLLED for (int k = 0; k < AT_ONCE; k++) {
            const int i = first + k * blockDim.x;
            UNROLLED for (int c = 0; c < N; c++) pixels[k][c] = i < area ? planes[c * area + i] : 0;
        }
        UNROLLED for (int k = 0; k < AT_ONCE; k++) {
            const int i = first + k * blockDim.x;
            change(pixels[k]);
            UNROLLED for (int c = 0; c < N; c++) if (i < area) planes[c * area + i] = stored<T>(pixels[k][c]);
        }
    }
}

// One operation on N planes: red, green and blue together, or any channel alone.
template <typename T, int N>
__device__ void operate(T *planes, int area, int op, double exact_amount, int backend) {
    const float amount = exact_amount, rest = 1 - exact_amount;
    const float other = op == CONTRAST ? mean_grey<T, N>(planes, area, backend) : 0;
    const float levels = op == POSTERIZE ? 1 << (int)amount : 1;
    const int shift = op == HUE ? (int)(exact_amount * 255) : 0;
    if (op == AUTOCONTRAST) find_extremes(planes, area, N);
    if (op == EQUALIZE) find_equalizers(planes, area, N);
#define EACH_COLOUR(result) UNROLLED for (int c = 0; c < N; c++) { const float value = pixel[c]; pixel[c] = (result); }
    change_pixels<T, N, N == 3 ? 2 : 1>(planes, area, [&](float *pixel) {
        if (op == BRIGHTNESS || op == CONTRAST) {
            EACH_COLOUR(blend<T>(value, other, amount, rest, backend))
        } else if (op == SATURATION || op == GREY) {
            const float grey = grey_of<T, N>(pixel, backend);
            EACH_COLOUR(op == GREY ? grey : blend<T>(value, grey, amount, rest, backend))
            if (backend == OPENCV) EACH_COLOUR(rintf(value))
        } else if (op == HUE) {
            if constexpr (N == 3) {
                if (IS_BYTE<T> && backend == PIL) shift_hue(pixel, shift);
                else turn_hue<T>(pixel, amount);
            }
        } else if (op == POSTERIZE) {
            EACH_COLOUR(IS_BYTE<T> ? (int)value & 0xFF00 >> (int)amount : clamp(floorf(value * levels), 0, levels - 1) / levels)
        } else if (op == SOLARIZE) {
            EACH_COLOUR(value >= amount ? WHITE<T> - value : value)
        } else if (op == SOLARIZE_ADD) {
            EACH_COLOUR(value < 128 ? value + amount : value)
        } else if (op == AUTOCONTRAST) {
            EACH_COLOUR(stretch<T>(value, statistics.low[c], statistics.high[c], backend))
        } else {
            EACH_COLOUR(statistics.tables[c][level_of<T>(value)] * (IS_BYTE<T> ? 1 : 1 / 255.f))
        }
    });
#undef EACH_COLOUR
}

template <typename T>
__device__ void colour(Image<T> image, const InPlaceOp &inplace_op, const double *program) {
    const int backend = inplace_op.settings[0], colours = inplace_op.settings[1], slots = inplace_op.settings[2];
    for (int slot = 0; slot < slots; slot++) {
        const int op = program[2 * slot];
        const double amount = program[2 * slot + 1];
        if (op == NO_OP) continue;
        if (colours == 3) operate<T, 3>(image.pixels, image.area, op, amount, backend);
        else for (int c = 0; c < colours; c++) operate<T, 1>(image.pixels + c * image.area, image.area, op, amount, backend);
        if (op == HUE && image.channels > colours) EACH_INDEX(i, image.area) image.pixels[colours * image.area + i] = 255;
    }
}

__device__ void lookup(Image<unsigned char> image, const unsigned char *tables) {
    _Pragma("unroll 1") for (int c = 0; c < image.channels; c++) {
        unsigned char *plane = image.pixels + c * image.area;
        EACH_INDEX(i, image.area) plane[i] = tables[256 * c + plane[i]];
    }
}
