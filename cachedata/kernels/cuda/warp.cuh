// `Warp`. Its settings are the back end, the interpolation, the grid, whether the grid's products are fused,
// and whether there is a fill. Its constants are the fill.

enum { NEAREST, BILINEAR, BICUBIC };    // inplace_ops.Interpolation
enum { NO_GRID, AFFINE, PERSPECTIVE };  // inplace_ops.Grid

// A source pixel, and how far the position is past that pixel's centre. NaN, from a degenerate matrix, is outside.
struct Position {
    int row, column;
    float below, right;
    bool inside;
};

__device__ Position locate_on_grid(const double *m, int y, int x, int grid, bool fused) {
    const float height = m[9], width = m[10];
    const float down = y + (grid == AFFINE ? (1 - (float)m[11]) * 0.5f : 0.5f);
    const float across = x + (grid == AFFINE ? (1 - (float)m[12]) * 0.5f : 0.5f);
    const auto dot = [&](int at) {
        const float first = across * (float)m[at], second = m[at + 1];
        return (fused ? fmaf(down, second, first) : first + down * second) + (float)m[at + 2];
    };
    float column = dot(0), row = dot(3);
    if (grid == PERSPECTIVE) column = column / dot(6) - 1, row = row / dot(6) - 1;
    column = rintf(fmaf(column + 1, width * 0.5f, -0.5f)), row = rintf(fmaf(row + 1, height * 0.5f, -0.5f));
    const bool inside = row >= 0 && row < height && column >= 0 && column < width;
    return {inside ? (int)row : 0, inside ? (int)column : 0, 0, 0, inside};
}

// The first pixel spans 0 to 1.
__device__ Position position_at(double column, double row, double width, double height, bool between) {
    const bool inside = row >= 0 && row < height && column >= 0 && column < width;
    if (between) column -= 0.5, row -= 0.5;
    column = column > -2 ? fmin(column, width) : -2, row = row > -2 ? fmin(row, height) : -2;
    const double top = floor(row), left = floor(column);
    return {(int)top, (int)left, (float)(row - top), (float)(column - left), inside};
}

// In float64, since a shear puts many positions right on a pixel's edge.
__device__ Position locate(const double *m, int y, int x, bool between) {
    const double height = m[9], width = m[10];
    double column = m[0] * x + (m[1] * y + m[2]), row = m[3] * x + (m[4] * y + m[5]);
    if (m[6] != 0 || m[7] != 0 || m[8] != 1) {
        const double depth = m[6] * x + (m[7] * y + m[8]);
        column /= depth, row /= depth;
    }
    return position_at(column, row, width, height, between);
}

__device__ float mix(float a, float b, float share) { return fmaf(b - a, share, a); }

// The cubic convolution kernel with a = -1, which PIL's warps use, between b and c.
__device__ float cubic(float a, float b, float c, float d, float share) {
    const float third = (b - a) + (d - c), second = (a - b) - third;
    return fmaf(fmaf(fmaf(third, share, second), share, c - a), share, b);
}

struct Sampling {
    bool hard, has_fill;
    int interpolation, height, width, out_height, out_width;
};

// Gives each pixel the value at the Position that `find` returns for its row and column.
template <typename T, typename Finder>
__device__ void sample(Image<T> image, Sampling how, const double *fill, Finder find) {
    const bool hard = how.hard, has_fill = how.has_fill;
    const int interpolation = IS_MASK<T> ? NEAREST : how.interpolation;
    const int height = how.height, width = how.width, out_height = how.out_height, out_width = how.out_width;
    if (height == 0 || width == 0) return;
    const T *source = copy_to_scratch(image);

    EACH_INDEX(i, out_height * out_width) {
        const int y = i / out_width, x = i % out_width;
        const Position p = find(y, x);
        _Pragma("unroll 1") for (int c = 0; c < image.channels; c++) {
            const T *plane = source + c * image.area;
            T &out = image.pixels[c * image.area + y * image.width + x];
            const auto edged = [&](int down, int across) -> float {
                return plane[min(max(p.row + down, 0), height - 1) * image.width + min(max(p.column + across, 0), width - 1)];
            };
            const auto has = [&](int down, int across) {
                return (unsigned)(p.row + down) < (unsigned)height && (unsigned)(p.column + across) < (unsigned)width;
            };
            const auto bilinear = [&](auto at) {
                return mix(mix(at(0, 0), at(0, 1), p.right), mix(at(1, 0), at(1, 1), p.right), p.below);
            };
            if (!p.inside && (hard || interpolation == NEAREST)) {
                out = (T)fill[c];
            } else if (interpolation == NEAREST) {
                out = plane[p.row * image.width + p.column];
            } else if (hard) {
                const auto line = [&](int down) {
                    return cubic(edged(down, -1), edged(down, 0), edged(down, 1), edged(down, 2), p.right);
                };
                const float value = interpolation == BILINEAR ? bilinear(edged) : cubic(line(-1), line(0), line(1), line(2), p.below);
                // PIL truncates in float64. The margin keeps float32 from ending just below a whole number.
                out = stored<T>(clamp(value + 1e-4f, 0, 255));
            } else {
                float value = bilinear([&](int down, int across) { return has(down, across) ? edged(down, across) : 0; });
                if (has_fill) value = fmaf(value - (float)fill[c], bilinear(has), (float)fill[c]);
                out = stored<T>(IS_BYTE<T> ? value + 0.5f : value);
            }
        }
    }
}

template <typename T>
__device__ void warp(Image<T> image, const InPlaceOp &op, const double *m, const double *fill) {
    const int interpolation = IS_MASK<T> ? NEAREST : (int)op.settings[1], grid = op.settings[2];
    const bool fused = op.settings[3];
    const Sampling how = {op.settings[0] == PIL, op.settings[4] != 0, interpolation, (int)m[9], (int)m[10], (int)m[11], (int)m[12]};
    sample(image, how, fill, [&](int y, int x) {
        return grid ? locate_on_grid(m, y, x, grid, fused) : locate(m, y, x, interpolation != NEAREST);
    });
}
