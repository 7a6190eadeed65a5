// `Patch`. Its settings are whether it adds and whether it clips. Its constants are sigma, then the means.

__device__ unsigned hash_round(unsigned x, int shift, unsigned factor) { return (x ^ x >> shift) * factor; }

// The first two of inplace_ops.NOISE_ROUNDS.
__device__ unsigned hashed(unsigned at, unsigned key, unsigned other_key) {
    return hash_round(hash_round(at + key, 16, 0x21F0AAAD) ^ other_key, 15, 0x735A2D97);
}

// By Box and Muller's method.
__device__ float deviate(unsigned at, unsigned key, unsigned other_key) {
    const unsigned bits = hashed(at / 2, key, other_key);
    const float radius = sqrtf(-2 * logf((bits >> 8 | 1) * 0x1p-24f));
    const float half_turns = (int)hash_round(bits, 15, 0x7FEB352D) * 0x1p-32f;
    return at % 2 == 0 ? radius * sinpif(half_turns) : (bits & 128 ? -radius : radius) * cospif(half_turns);
}

template <typename T>
__device__ void patch(Image<T> image, const InPlaceOp &op, const double *numbers, const double *constants) {
    const bool adds = op.settings[0], clips = op.settings[1];
    const int top = numbers[0], left = numbers[1], height = numbers[2], width = numbers[3];
    const unsigned key = numbers[4], other_key = numbers[5];
    const bool has_own = op.row_bytes > 6 * 8;
    const float sigma = has_own ? constants[0] * numbers[7] : constants[0];
    _Pragma("unroll 1") for (int c = 0; c < image.channels; c++) {
        const float mean = has_own ? constants[1 + c] + numbers[6] : constants[1 + c];
        EACH_INDEX(i, height * width) {
            const int at = c * image.area + (top + i / width) * image.width + left + i % width;
            float value = sigma ? mean + deviate(at, key, other_key) * sigma : mean;
            if (IS_BYTE<T>) value = truncf(value);
            if (adds) value += image.pixels[at];
            image.pixels[at] = stored<T>(clips ? clamp(value, 0, WHITE<T>) : value);
        }
    }
}
