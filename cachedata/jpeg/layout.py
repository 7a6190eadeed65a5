"""The layout of a payload. docs/format.md describes it, and released caches depend on every number here."""

import struct

import numpy as np

#: Height, width, colours, and how many pixels share a chroma sample across and down.
HEADER = struct.Struct("<HHBBBx")
HEADER_BYTES = HEADER.size
#: The colours: one plane as one channel or as three, or YCbCr in either order of channels.
GREY, GREY_AS_RGB, RGB, BGR = range(4)
#: The blocks in a segment, which is a part of a row of blocks that needs no other.
SEGMENT = 8
#: No Huffman code is longer, so that one look-up decodes any.
CODE_BITS = 11
#: An AC symbol is 16 times a run of zeros plus a size, as in JPEG. The DC symbols are sizes, and come last.
AC_SYMBOLS, SYMBOLS = 256, 272
END_OF_BLOCK, SIXTEEN_ZEROS = 0x00, 0xF0
#: After a plane's bits come its quantization table and its code lengths, and then its segments' lengths.
QUANTIZATION_BYTES = 128
TABLE_BYTES = QUANTIZATION_BYTES + SYMBOLS // 2
#: No payload decodes to more than so many times its size.
MOST_GAIN = 512

#: Where each coefficient lies in its block.
ZIGZAG = np.array(
    sorted(range(64), key=lambda at: (diagonal := at // 8 + at % 8, at if diagonal % 2 else -at)), np.uint8
)
