"""How large a description may be. Each limit lies well above real use; docs/formats.md states them."""

HEADER_BYTES = 100_000_000
"""A safetensors, GGUF or NumPy header, a zip directory, an index, or one plain value."""
HEADER_FIELDS = 4_000_000
"""In a GGUF header or a msgpack file."""
NESTING = 200
DIMENSIONS = 32
PICKLE_STEPS = 10_000_000
DESCRIPTION_BYTES = 400_000_000
"""What the keys and values of one part take in memory, with shared objects counted each time that they appear."""
FREE_TENSOR_BYTES = 8 << 30
TENSOR_BYTES_PER_STORED_BYTE = 1000
"""Strides of 0, shared storage and compression let tensors be larger than their files: by this much."""
