"""The numbers of tensors' types in a GGUF file, besides those of `kernels.ggml`."""

from qtool.kernels.ggml import BlockType

PLAIN_TYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
    43: "float8_e4m3fn",
}
#: What one fork of llama.cpp means by the same numbers. Only the size of the data tells.
FORKED_TYPES = {42: BlockType("Q2_0", 128, 34)}
#: Types that llama.cpp has withdrawn, or uses only while it computes.
UNREAD_TYPES = {4: "Q4_2", 5: "Q4_3", 9: "Q8_1", 15: "Q8_K"}
UNREAD_TYPES |= {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
