#!/usr/bin/env bash
# Runs the tests of the C code on a copy built with AddressSanitizer and UBSan. Needs GCC on Linux.
set -euo pipefail
cd "$(dirname "$0")/.."

copy=$(mktemp -d)
trap 'rm -r "$copy"' EXIT
CFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv -g" \
  python setup.py -q egg_info --egg-base "$copy" build --build-lib "$copy/lib" --build-temp "$copy/objects"

# Python itself frees little at exit, and its own allocator would hide overruns of small buffers.
export PYTHONPATH="$copy/lib" PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0
LD_PRELOAD="$(gcc -print-file-name=libasan.so) $(gcc -print-file-name=libstdc++.so)"
export LD_PRELOAD
python -c "from samerun import kernels; assert kernels.native.__file__.startswith('$copy')"
python -c "from samerun.probe import digest; assert digest.compiled and digest.__file__.startswith('$copy')"
python -m pytest -q -s tests/probe/test_digest_c.py tests/kernels tests/diff/test_{statistics,causes,batches}.py \
  tests/formats/test_{mutations,limits}.py -k "not one_gigabyte" "$@"
