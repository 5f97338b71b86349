"""A small sum with its neighbours, as in a decoding step. cpp/gpu/fused/fused_sum.h runs it."""
