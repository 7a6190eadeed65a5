// `WarpAffine` and `ShiftHSV`.

enum { NO_BORDER, CONSTANT, EDGE, REFLECT, SYMMETRIC };  // primitives.Border

// A position along one axis. It is within the image, or for a constant border up to a pixel outside.
__device__ double position_of(const double *m, int y, int x, int side, const InPlaceOp &op) {
    const bool bilinear = op.settings[0], fixed_point = op.settings[2];
    const int border = op.settings[1];
    const double across = m[0] * x, down = m[1] * y + m[2];
    double at = fixed_point ? (rint(across * 1024) + rint(down * 1024)) * (1 / 1024.) : across + down;
    if (!bilinear) at = floor(at + 0.5);
    else if (fixed_point) at = floor(at * 32 + 0.5) * (1 / 32.);
    if (border == CONSTANT) return fmin(fmax(at, -1.), (double)side);
    if (border != EDGE) {
        const double half = border == SYMMETRIC ? 0.5 : 0, period = fmax(2 * (side - 1 + 2 * half), 1.);
        at = fabs(at + half - period * rint((at + half) / period)) - half;
    }
    return fmin(fmax(at, 0.), side - 1.);
}

// The settings are whether it is bilinear, the border, and whether it is in fixed point. The constants are the fill.
template <typename T>
__device__ void warp_affine(Image<T> image, const InPlaceOp &op, const double *m, const double *fill) {
    const T *source = copy_to_scratch(image);
    EACH_INDEX(i, image.area) {
        const int y = i / image.width, x = i % image.width;
        const double column = position_of(m, y, x, image.width, op), row = position_of(m + 3, y, x, image.height, op);
        const int left = floor(column), top = floor(row);
        const float right = column - left, below = row - top;
        _Pragma("unroll 1") for (int c = 0; c < image.channels; c++) {
            const auto at = [&](int down, int across) {
                const bool inside = (unsigned)(top + down) < (unsigned)image.height && (unsigned)(left + across) < (unsigned)image.width;
                return inside ? source[c * image.area + (top + down) * image.width + left + across] : (T)fill[c];
            };
            T &out = image.pixels[c * image.area + i];
            if (!IS_BYTE<T> || !op.settings[0]) out = at(0, 0);
            else out = stored<T>(mix(mix(at(0, 0), at(0, 1), right), mix(at(1, 0), at(1, 1), right), below) + 0.5f);
        }
    }
}

// In OpenCV's arithmetic of 12 fractional bits.
__device__ int quotient(int value, int scale, int divisor) {
    divisor = max(divisor, 1);
    return (value * (((scale << 12) + divisor / 2) / divisor) + 2048) >> 12;
}

__device__ void shift_hsv(Image<unsigned char> image, const double *shifts) {
    const int turn = shifts[0], saturate = shifts[1], brighten = shifts[2];
    EACH_INDEX(i, image.area) {
        unsigned char *pixel = image.pixels + i;
        const int r = pixel[0], g = pixel[image.area], b = pixel[2 * image.area];
        const int high = max(max(r, g), b), span = high - min(min(r, g), b);
        const int hue = quotient(high == r ? g - b : high == g ? b - r + 2 * span : r - g + 4 * span, 30, span) + turn;
        const int saturation = quotient(span, 255, high), value = min(max(high + brighten, 0), 255);
        const int chroma = saturation ? value * min(max(saturation + saturate, 0), 255) : 0;
        UNROLLED for (int c = 0; c < 3; c++) {
            const int fall = min(max(60 - abs((hue + 150 - 60 * c) % 180 - 60), 0), 30);
            pixel[c * image.area] = (value * 30 * 255 - chroma * fall) / (30 * 255);
        }
    }
}
