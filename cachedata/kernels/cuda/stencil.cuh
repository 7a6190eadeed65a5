// `Blur`, `BoxBlur` and `Sharpen`.

// How many of the weights beside the centre count. The rest move a byte by 0.1, and a float by 1e-6, at the most.
template <typename T>
__device__ int reach_of(const float *weights, int radius) {
    while (radius && weights[radius] < (IS_BYTE<T> ? 3e-5f : 3e-8f)) radius--;
    return radius;
}

// Around `centre`, which is number `at` on a mirrored line of `length` values that lie `apart`.
template <typename T>
__device__ float convolve(const T *centre, int at, int length, int apart, const float *weights, int reach) {
    float total = weights[0] * *centre;
    _Pragma("unroll 2") for (int k = 1; k <= reach; k++) {
        const int before = abs(at - k) - at, after = min(k, 2 * (length - 1 - at) - k);
        total = fmaf(weights[k], (float)centre[before * apart] + centre[after * apart], total);
    }
    return total;
}

// The settings are the two radii, and the number of weights for each axis. The weights are float32.
template <typename T>
__device__ void blur(Image<T> image, const InPlaceOp &op, const float *down) {
    const float *across = down + op.settings[2];
    const int rows = reach_of<T>(down, op.settings[0]), columns = reach_of<T>(across, op.settings[1]);
    float *tall = (float *)image.scratch;
    EACH_INDEX(i, image.channels * image.area)
        tall[i] = convolve(image.pixels + i, i / image.width % image.height, image.height, image.width, down, rows);
    __syncthreads();
    EACH_INDEX(i, image.channels * image.area) {
        const float value = convolve(tall + i, i % image.width, image.width, 1, across, columns);
        image.pixels[i] = stored<T>(IS_BYTE<T> ? value + 0.5f : value);
    }
}

// `boxes` is a row of `BoxBlur.boxes`. Both axes have as many passes, so the last one writes the image.
__device__ void box_blur(Image<unsigned char> image, const Long *boxes) {
    unsigned char *source = image.pixels, *out = (unsigned char *)image.scratch;
    const int passes = boxes[3];
    _Pragma("unroll 1") for (int pass = 0; pass < 2 * passes; pass++) {
        const bool across = pass < passes;
        const Long *box = boxes + (across ? 4 : 0), radius = box[0];
        const int last = (across ? image.width : image.height) - 1, apart = across ? 1 : image.width;
        const unsigned weight = box[1], side_weight = box[2];
        EACH_INDEX(i, image.channels * image.area) {
            const int at = i / apart % (last + 1);
            const int low = radius < at ? at - radius : 0, high = radius < last - at ? at + radius : last;
            const unsigned char *line = source + (i - at * apart);
            unsigned inside = (radius - (at - low)) * line[0] + (radius - (high - at)) * line[last * apart];
            _Pragma("unroll 1") for (int k = low; k <= high; k++) inside += line[k * apart];
            const unsigned beside = line[max(low - 1, 0) * apart] + line[min(high + 1, last) * apart];
            out[i] = (inside * weight + beside * side_weight + (1u << 23)) >> 24;
        }
        __syncthreads();
        unsigned char *written = out;
        out = source, source = written;
    }
}

// The settings are the back end and the number of colours.
template <typename T>
__device__ void sharpen(Image<T> image, const InPlaceOp &op, double factor) {
    const int backend = op.settings[0], colours = op.settings[1], width = image.width;
    const float share = factor, rest = 1 - factor;
    const T *source = copy_to_scratch(image);
    EACH_INDEX(i, colours * image.area) {
        const int y = i / width % image.height, x = i % width;
        const float value = source[i];
        float smooth = value;
        if (y > 0 && y < image.height - 1 && x > 0 && x < width - 1) {
            const auto column = [&](int at) { return (float)source[at - width] + source[at] + source[at + width]; };
            smooth = (column(i - 1) + column(i) + column(i + 1) + 4 * value) * (1 / 13.f);
            if (IS_BYTE<T>) smooth = rintf(smooth);
        }
        image.pixels[i] = stored<T>(backend == V2 ? clamp(fmaf(rest, smooth - value, value), 0, WHITE<T>)
                                                  : blend<T>(value, smooth, share, rest, backend));
    }
}
