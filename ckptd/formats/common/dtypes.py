"""Element types, under torch's names, which for the common ones are numpy's too."""

_NAMES_BY_SIZE = {
    1: "bool uint8 int8 qint8 quint8 quint4x2 quint2x4 bits8 bits1x8 bits2x4 bits4x2 float4_e2m1fn_x2 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu",
    2: "uint16 int16 bits16 float16 bfloat16",
    4: "uint32 int32 qint32 float32 complex32",
    8: "uint64 int64 float64 complex64",
    16: "complex128",
}

ITEM_SIZE = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}

# A complex number is averaged and checked as two real ones.
REAL_PART = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}

# This type packs two numbers in a byte, and torch cannot convert it.
PACKED = "float4_e2m1fn_x2"

# The types that are averaged, each with the real type of its parts.
FLOATS = {name: name for name in ITEM_SIZE if "float" in name and name != PACKED} | REAL_PART

# The bits of infinity, in the types that have one. Every larger pattern is a NaN.
INFINITY_BITS = {"float64": 0x7FF << 52, "float32": 0xFF << 23, "bfloat16": 0x7F80, "float16": 0x7C00}
INFINITY_BITS |= {"float8_e5m2": 0x7C}
