"""Judging the CUDA route: by estimates without a card, and by checks and timings on one."""
