// The kernels that prepare a column's ids for a lookup.

#include <limits>

#include "member.h"

namespace {

void Store(const Member& member, int list, tf::Type type, const std::vector<int64_t>& values) {
  const Tensor output = member.output(list, type, {int64_t(values.size())});
  if (type == tf::kInt32) {
    std::copy(values.begin(), values.end(), output.data<int32_t>());
  } else {
    std::copy(values.begin(), values.end(), output.data<int64_t>());
  }
}

// Gives the bits of TensorFlow's FingerprintCat64.
uint64_t JoinHashes(uint64_t first, uint64_t second) {
  constexpr uint64_t kFactor = 0xc6a4a7935bd1e995;
  const auto mix = [](uint64_t value) { return value ^ (value >> 47); };
  return mix(mix((first ^ kFactor ^ mix(second * kFactor) * kFactor) * kFactor) * kFactor);
}

uint64_t HashOf(const tf::String* text) {
  return tf::Fingerprint64(tf::StringGetDataPointer(text), tf::StringGetSize(text));
}

}  // namespace

// (strings, the number of buckets) -> (each string's bucket, whether it is empty)
void Hash(const Member& member) {
  const Tensor strings = member.input(0);
  const Integers buckets(member.input(1));
  Require(tf::Fingerprint64 && buckets.size == 1 && buckets[0] > 0, "There is no such hash");
  const Tensor ids = member.output(0, tf::kInt64, strings.dims());
  const Tensor is_empty = member.output(1, tf::kBool, strings.dims());
  const tf::String* text = strings.data<tf::String>();
  int64_t* id = ids.data<int64_t>();
  bool* empty = is_empty.data<bool>();
  for (int64_t i = 0, count = strings.size(); i < count; ++i) {
    id[i] = HashOf(text + i) % uint64_t(buckets[0]);
    empty[i] = tf::StringGetSize(text + i) == 0;
  }
}

// Crosses up to four features that have one value in each row. Each has two lists, for integers
// and for strings. It uses the one that is a matrix, if there is one.
// (the hash's key and the number of buckets, the features) -> each row's bucket
void Cross(const Member& member) {
  const Integers settings(member.input(0));
  Require(tf::Fingerprint64 && settings.size == 2 && settings[1] > 0, "There is no such hash");
  std::vector<uint64_t> hashes;
  for (int list = 1, features = 0; list <= 8; ++list) {
    Tensor feature = member.input(list);
    if (feature.rank() != 2) continue;
    if (features++ == 0) hashes.assign(feature.rows(), settings[0]);
    Require(feature.size() == int64_t(hashes.size()), "Expected the same batch size in a cross");
    if (list % 2) {
      const Integers values(std::move(feature));
      for (int64_t i = 0; i < values.size; ++i) hashes[i] = JoinHashes(hashes[i], values[i]);
    } else {
      const tf::String* text = feature.data<tf::String>();
      for (uint64_t& hash : hashes) hash = JoinHashes(hash, HashOf(text++));
    }
  }
  const Tensor ids = member.output(0, tf::kInt64, {int64_t(hashes.size())});
  int64_t* id = ids.data<int64_t>();
  for (const uint64_t hash : hashes) *id++ = hash % uint64_t(settings[1]);
}

// Gives each empty row of a sparse tensor the id 0, and puts the ids in the order of their rows.
// (indices, ids, dense_shape) -> (rows, ids, is_empty)
void FillEmptyRows(const Member& member) {
  const Integers indices(member.input(0)), ids(member.input(1)), shape(member.input(2));
  Require(indices.tensor.rank() == 2 && ids.tensor.rank() == 1 && shape.size > 0 && shape[0] >= 0,
          "The sparse tensor is not valid");
  Require(indices.tensor.rows() == ids.size && indices.tensor.width() == shape.size,
          "The indices of the sparse tensor do not match its values or its shape");
  const int64_t row_count = shape[0];
  const Tensor is_empty = member.output(2, tf::kBool, {row_count});

  // At first the number of ids in each row, and then the place of the row's next id.
  std::vector<int64_t> next(row_count);
  for (int64_t i = 0; i < ids.size; ++i) {
    const int64_t row = indices[i * shape.size];
    if (!IsInRange(row, row_count)) {
      throw Failure{"indices(" + std::to_string(i) + ", 0) is invalid: " + std::to_string(row) +
                    " >= " + std::to_string(row_count)};
    }
    ++next[row];
  }
  std::vector<int64_t> rows;
  rows.reserve(ids.size + row_count);
  bool* empty = is_empty.data<bool>();
  for (int64_t row = 0; row < row_count; ++row) {
    const int64_t count = next[row];
    empty[row] = count == 0;
    next[row] = rows.size();
    do rows.push_back(row);
    while (int64_t(rows.size()) < next[row] + count);
  }
  std::vector<int64_t> filled(rows.size());
  for (int64_t i = 0; i < ids.size; ++i) filled[next[indices[i * shape.size]]++] = ids[i];
  Store(member, 0, tf::kInt64, rows);
  Store(member, 1, ids.tensor.type(), filled);
}

// Lists the ids in the order in which each first occurs. A masked id counts as 0.
// (ids, mask) -> (distinct ids, each id's place among those)
void Unique(const Member& member) {
  const Integers ids(member.input(0));
  Require(ids.tensor.rank() == 1, "unique expects a 1D vector.");
  Require(ids.size <= std::numeric_limits<int32_t>::max(), "unique has too many elements");
  const Mask mask(member.input(1), ids.size);
  const Tensor output = member.output(1, tf::kInt32, {ids.size});
  int32_t* places = output.data<int32_t>();

  // A hash table with linear probing, which is at most a quarter full.
  int bits = 1;
  while ((int64_t{1} << bits) < 4 * ids.size) ++bits;
  std::vector<int32_t> slots(size_t{1} << bits, -1);
  std::vector<int64_t> distinct;
  distinct.reserve(ids.size);
  for (int64_t i = 0; i < ids.size; ++i) {
    const int64_t id = mask[i] ? 0 : ids[i];
    size_t slot = uint64_t(id) * 0x9E3779B97F4A7C15 >> (64 - bits);  // Fibonacci hashing.
    while (slots[slot] >= 0 && distinct[slots[slot]] != id) slot = (slot + 1) & (slots.size() - 1);
    if (slots[slot] < 0) {
      slots[slot] = int32_t(distinct.size());
      distinct.push_back(id);
    }
    places[i] = slots[slot];
  }
  Store(member, 0, ids.tensor.type(), distinct);
}
