// Runs a loop on several threads, and with AVX2 if the CPU has it.
//
// Neither changes a result. Each value is computed by one thread, and the build forbids the
// compiler to reorder or to fuse floating-point operations.
#pragma once

#include <algorithm>
#include <cstdint>
#include <system_error>
#include <thread>
#include <type_traits>
#include <vector>

// Set when the library is loaded.
inline int vector_bits = 128;

#if defined(__x86_64__)
template <class Loop>
__attribute__((target("avx2"), flatten)) void With256Bits(const Loop& loop) {
  loop();
}
#endif

template <class Loop>
void Vectorized(const Loop& loop) {
#if defined(__x86_64__)
  if (vector_bits == 256) return With256Bits(loop);
#endif
  loop();
}

// One thread's part of a loop.
struct Part {
  int64_t number, count;

  int64_t begin(int64_t size) const { return size * number / count; }
  int64_t end(int64_t size) const { return size * (number + 1) / count; }
  bool owns(int64_t row) const { return count == 1 || row % count == number; }
};

// Starting a thread takes about as long as handling this many values does.
constexpr int64_t kValuesPerThread = 1 << 17;

// Calls `loop(part, width)` for each part. The loop handles `rows` rows, and must not throw.
template <class Loop>
void ForEachPart(int threads, int64_t rows, int64_t width, const Loop& loop) {
  const int64_t count = std::clamp<int64_t>(rows * width / kValuesPerThread, 1, threads);
  const auto run = [&](int64_t number) {
    const Part part{number, count};
    // A linear model's rows have one value, for which a vector loop is only overhead.
    if (width == 1) return loop(part, std::integral_constant<int64_t, 1>());
    Vectorized([&] { loop(part, width); });
  };
  std::vector<std::thread> others;
  others.reserve(count - 1);
  for (int64_t number = 1; number < count; ++number) {
    try {
      others.emplace_back(run, number);  // It inherits TensorFlow's flushing of denormals.
    } catch (const std::system_error&) {
      run(number);
    }
  }
  run(0);
  for (std::thread& other : others) other.join();
}

// How many ids ahead a loop asks for a table's rows.
constexpr int64_t kLookAhead = 12;

inline void Prefetch(const float* row, int64_t width) {
  // The hardware finds the rest of a longer row by itself.
  for (int64_t start = 0; start < std::min<int64_t>(width, 64); start += 16) {
    __builtin_prefetch(row + start);
  }
}
