// `Elastic`. Its settings are whether it is bilinear, whether there is a fill, and the number of weights for an axis.
// Its constants are the two scales, the fill, and then the weights as float32.
// The scratch memory holds a copy of the image, and after that three planes of floats.

template <typename T>
__device__ void elastic(Image<T> image, const InPlaceOp &op, const double *keys, const double *constants) {
    const int width = image.width, height = image.height, area = image.area, length = op.settings[2];
    const unsigned key = keys[0], other_key = keys[1];
    const float *weights = (const float *)(constants + 2 + image.channels);
    float *shifts = (float *)image.scratch + (image.channels * (Long)area * sizeof(T) + 3) / 4, *tall = shifts + 2 * (Long)area;
    _Pragma("unroll 1") for (int plane = 0; plane < 2; plane++) {
        const float *down = weights + 2 * plane * length, *across = down + length;
        const int rows = reach_of<float>(down, length - 1), columns = reach_of<float>(across, length - 1);
        float *noise = shifts + plane * area;
        EACH_INDEX(i, area) {
            const unsigned bits = hash_round(hashed(plane * (unsigned)area + i, key, other_key), 15, 0x7FEB352D);
            noise[i] = (bits >> 8) * 0x1p-23f - 1;
        }
        __syncthreads();
        EACH_INDEX(i, area) tall[i] = convolve(noise + i, i / width, height, width, down, rows);
        __syncthreads();
        EACH_INDEX(i, area) noise[i] = convolve(tall + i, i % width, width, 1, across, columns);
        __syncthreads();
    }
    const float x_scale = constants[0], y_scale = constants[1];
    const Sampling how = {false, op.settings[1] != 0, op.settings[0] ? BILINEAR : NEAREST, height, width, height, width};
    sample(image, how, constants + 2, [&](int y, int x) {
        const int i = y * width + x;
        return position_at(x + 0.5 + shifts[i] * x_scale, y + 0.5 + shifts[area + i] * y_scale, width, height, how.interpolation != NEAREST);
    });
}
