// The kernels that read a table's rows, and the one that sums their gradients.
//
// Each adds and scales in the order that TensorFlow's kernel does, and so gets the same bits.

#include <cmath>

#include "loops.h"
#include "member.h"

namespace {

// The option of Combine and SumByPlace.
enum Combiner { kSum, kMean, kSqrtN };

void CheckIds(const Integers& ids, int64_t limit, const Mask* mask = nullptr) {
  for (int64_t i = 0; i < ids.size; ++i) {
    const int64_t id = mask && (*mask)[i] ? 0 : ids[i];
    if (IsInRange(id, limit)) continue;
    std::string position;
    const Dims dims = ids.tensor.dims();
    for (int64_t axis = int64_t(dims.size()) - 1, rest = i; axis >= 0; rest /= dims[axis--]) {
      position = (axis ? "," : "[") + std::to_string(rest % dims[axis]) + position;
    }
    throw Failure{"indices" + position + (dims.empty() ? "" : "]") + " = " + std::to_string(id) +
                  " is not in [0, " + std::to_string(limit) + ")"};
  }
}

// Sets `sum` to the sum of `count` rows, which `row_at` gives.
template <class Width, class RowAt>
void AddRows(float* __restrict sum, Width width, int64_t count, const RowAt& row_at) {
  const float* first = row_at(0);
  for (int64_t k = 0; k < width; ++k) sum[k] = first[k];
  for (int64_t n = 1; n < count; ++n) {
    const float* row = row_at(n);
    for (int64_t k = 0; k < width; ++k) sum[k] += row[k];
  }
}

// TensorFlow adds from two to nine rows first, and then eight at a time. It multiplies a sum of
// fewer than ten rows by a reciprocal, and divides a longer one.
template <class Width, class RowAt>
void CombineRows(float* __restrict out, float* __restrict scratch, Width width, int64_t count,
                 int combiner, const RowAt& row_at) {
  const int64_t head = count < 10 ? count : 2 + (count - 2) % 8;
  AddRows(out, width, head, row_at);
  for (int64_t start = head; start < count; start += 8) {
    AddRows(scratch, width, 8, [&](int64_t n) { return row_at(start + n); });
    for (int64_t k = 0; k < width; ++k) out[k] += scratch[k];
  }
  if (combiner == kSum || count == 1) return;
  const float divisor = combiner == kMean ? float(count) : float(std::sqrt(double(count)));
  if (count < 10) {
    for (int64_t k = 0; k < width; ++k) out[k] *= 1 / divisor;
  } else {
    for (int64_t k = 0; k < width; ++k) out[k] /= divisor;
  }
}

}  // namespace

// (table, ids, mask, an example of the table's shape) -> the ids' rows, with zeros where masked
void Gather(const Member& member) {
  const Tensor table = member.variable(0);
  const Integers ids(member.input(1));
  const Mask mask(member.input(2), ids.size);
  CheckIds(ids, table.rows(), &mask);
  const Tensor output = member.output(0, tf::kFloat, table.dims(ids.tensor.dims(), 1));
  const float* values = table.data();
  float* rows = output.data();
  ForEachPart(member.threads, ids.size, table.width(), [&](Part part, auto width) {
    for (int64_t i = part.begin(ids.size), end = part.end(ids.size); i < end; ++i) {
      if (i + kLookAhead < end && !mask[i + kLookAhead]) {
        Prefetch(values + ids[i + kLookAhead] * width, width);
      }
      if (mask[i]) {
        std::fill_n(rows + i * width, int64_t(width), 0.f);
      } else {
        AddRows(rows + i * width, width, 1, [&](int64_t) { return values + ids[i] * width; });
      }
    }
  });
}

// Combines the table's rows at `ids[places]` that have the same number in `segments`.
// (table, ids, places, segments, mask, an example of the table's shape) -> a row for each segment
void Combine(const Member& member) {
  const Tensor table = member.variable(0);
  const Integers ids(member.input(1)), places(member.input(2)), segments(member.input(3));
  Require(places.size == segments.size, "segment_ids and indices should have same size.");
  CheckIds(ids, table.rows());
  CheckIds(places, ids.size);
  for (int64_t i = 0; i < segments.size; ++i) {
    Require(segments[i] >= 0 && segments[i] < INT64_MAX, "segment ids must be >= 0");
    Require(i == 0 || segments[i - 1] <= segments[i], "segment ids are not increasing");
  }
  const int64_t count = segments.size ? segments[segments.size - 1] + 1 : 0;
  const Mask mask(member.input(4), count);
  const Tensor output = member.output(0, tf::kFloat, table.dims({count}, 1));
  std::vector<int64_t> starts(count + 1);
  for (int64_t i = 0; i < segments.size; ++i) ++starts[segments[i] + 1];
  for (int64_t segment = 0; segment < count; ++segment) starts[segment + 1] += starts[segment];
  std::vector<float> scratch(member.threads * table.width());

  const float* values = table.data();
  float* rows = output.data();
  ForEachPart(member.threads, places.size, table.width(), [&](Part part, auto width) {
    for (int64_t segment = part.begin(count), end = part.end(count); segment < end; ++segment) {
      const int64_t start = starts[segment], length = starts[segment + 1] - start;
      const auto row_at = [&](int64_t n) {
        if (start + n + kLookAhead < places.size) {
          Prefetch(values + ids[places[start + n + kLookAhead]] * width, width);
        }
        return values + ids[places[start + n]] * width;
      };
      if (length == 0 || mask[segment]) {
        std::fill_n(rows + segment * width, int64_t(width), 0.f);
      } else {
        CombineRows(rows + segment * width, scratch.data() + part.number * width, width, length,
                    member.option, row_at);
      }
    }
  });
}

// The gradient of the two above: adds each id's row of `gradient` to that of its place. With no
// segments, the ids have a row each, and one with a negative place is left out.
// A row of the gradient may be wider than the table's, if it is that of a concatenation.
// (gradient, places, segments, mask, the distinct ids, an example of the table's shape, where
// this table's values start in a row) -> a row for each distinct id
void SumByPlace(const Member& member) {
  const Tensor gradient = member.input(0), example = member.input(5);
  const Integers places(member.input(1)), segments(member.input(2)), start(member.input(6));
  const int64_t stride = gradient.width();
  Require(start.size == 1 && start[0] >= 0 && start[0] <= stride - example.width(),
          "The gradient does not have the shape that the graph gives it");
  const int64_t row_count = gradient.rows(), place_count = member.input(4).size();
  const bool has_segments = member.option >= 0;
  Require(places.size == (has_segments ? segments.size : row_count),
          "The gradient does not match its indices");
  const Mask mask(member.input(3), row_count);
  for (int64_t i = 0; i < places.size; ++i) {
    if (places[i] >= place_count || (has_segments && places[i] < 0)) {
      throw Failure{"segment_ids[" + std::to_string(i) + "] = " + std::to_string(places[i]) +
                    " is out of range [0, " + std::to_string(place_count) + ")"};
    }
  }
  CheckIds(segments, row_count);
  std::vector<float> scales(row_count, 1);
  if (member.option > kSum) {
    std::vector<double> lengths(row_count);
    for (int64_t i = 0; i < segments.size; ++i) ++lengths[segments[i]];
    for (int64_t row = 0; row < row_count; ++row) {
      if (lengths[row] < 2) continue;
      scales[row] = float(1 / (member.option == kMean ? lengths[row] : std::sqrt(lengths[row])));
    }
  }

  const Tensor output = member.output(0, tf::kFloat, example.dims({place_count}, 1));
  const float* rows = gradient.data() + start[0];
  float* sums = output.data();
  ForEachPart(member.threads, places.size, example.width(), [&](Part part, auto width) {
    const int64_t begin = part.begin(place_count), end = part.end(place_count);
    std::fill(sums + begin * width, sums + end * width, 0.f);
    for (int64_t i = 0; i < places.size; ++i) {
      const int64_t row = has_segments ? segments[i] : i;
      if (row + kLookAhead < row_count) Prefetch(rows + (row + kLookAhead) * stride, width);
      if (places[i] < begin || places[i] >= end || mask[row]) continue;
      float* __restrict sum = sums + places[i] * width;
      const float scale = scales[row];
      for (int64_t k = 0; k < width; ++k) sum[k] += rows[row * stride + k] * scale;
    }
  });
}
