"""The types of a GGUF file's tensors, whichever release of `gguf` is installed."""

from typing import NamedTuple


class GgmlType(NamedTuple):
    number: int  # in a file
    values: int  # in one block
    block_bytes: int


GGML_TYPES = {
    "F32": GgmlType(0, 1, 4),
    "F16": GgmlType(1, 1, 2),
    "BF16": GgmlType(30, 1, 2),
    "Q4_0": GgmlType(2, 32, 18),
    "Q4_1": GgmlType(3, 32, 20),
    "Q5_0": GgmlType(6, 32, 22),
    "Q5_1": GgmlType(7, 32, 24),
    "Q8_0": GgmlType(8, 32, 34),
    "IQ4_NL": GgmlType(20, 32, 18),
    "MXFP4": GgmlType(39, 32, 17),
    "NVFP4": GgmlType(40, 64, 36),
    "Q2_K": GgmlType(10, 256, 84),
    "Q3_K": GgmlType(11, 256, 110),
    "Q4_K": GgmlType(12, 256, 144),
    "Q5_K": GgmlType(13, 256, 176),
    "Q6_K": GgmlType(14, 256, 210),
    "IQ1_S": GgmlType(19, 256, 50),
    "IQ1_M": GgmlType(29, 256, 56),
    "IQ2_XXS": GgmlType(16, 256, 66),
    "IQ2_XS": GgmlType(17, 256, 74),
    "IQ2_S": GgmlType(22, 256, 82),
    "IQ3_XXS": GgmlType(18, 256, 98),
    "IQ3_S": GgmlType(21, 256, 110),
    "IQ4_XS": GgmlType(23, 256, 136),
    "TQ1_0": GgmlType(34, 256, 54),
    "TQ2_0": GgmlType(35, 256, 66),
}

# Types that are not read, so that a refusal can name them.
_LLAMA_CPP = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"}
_LLAMA_CPP |= {41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3"}
_IK_LLAMA_CPP = {133: "Q6_0", 137: "IQ2_K", 138: "IQ3_K", 139: "IQ4_K", 140: "IQ5_K", 141: "IQ6_K"}
_IK_LLAMA_CPP |= {144: "IQ4_KS", 145: "IQ2_KS", 146: "IQ4_KSS", 152: "IQ5_KS", 156: "IQ3_KS"}
_IK_LLAMA_CPP |= {153: "IQ2_KT", 154: "IQ3_KT", 155: "IQ4_KT", 157: "IQ2_KL", 158: "IQ1_KT"}
_IK_LLAMA_CPP |= {219: "IQ1_S_R4", 229: "IQ1_M_R4", 337: "IQ2_K_R4", 338: "IQ3_K_R4"}
_IK_LLAMA_CPP |= {339: "IQ4_K_R4", 340: "IQ5_K_R4", 344: "IQ4_KS_R4", 352: "IQ5_KS_R4"}

TYPE_NAMES = (
    {kind.number: name for name, kind in GGML_TYPES.items()}
    | _LLAMA_CPP
    | {number: f"{name} of ik_llama.cpp" for number, name in _IK_LLAMA_CPP.items()}
)
