// `Blend`. Its setting is the number of groups.

template <typename T>
__device__ void blend_groups(Image<T> image, const InPlaceOp &op, const double *weights) {
    const int groups = op.settings[0], count = image.channels / groups * image.area;
    EACH_INDEX(i, count) {
        float total = 0;
        _Pragma("unroll 1") for (int group = 0; group < groups; group++)
            total += (float)weights[group] * image.pixels[group * count + i];
        image.pixels[i] = stored<T>(total);
    }
}
