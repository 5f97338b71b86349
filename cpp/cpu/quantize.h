#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "core/fp8.h"
#include "cpu/job.h"

namespace jaxreduce::cpu {

// `finish` returns once it has done the job, on as many threads as it likes.
void Quantize(const Quantization& q, const std::function<void(std::shared_ptr<Job>)>& finish);

// Returns the token's scale.
float QuantizeToken(Dtype dtype, Fp8 type, const void* input, int64_t width, float cap,
                    uint8_t* codes);

}  // namespace jaxreduce::cpu
