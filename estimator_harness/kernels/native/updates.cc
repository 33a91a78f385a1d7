// The kernels that apply an optimizer's sparse update in place.
//
// Each takes the variable and its slots, the gradient's rows, their ids, and then its settings.
// The parentheses follow TensorFlow's, since another order would round differently.

#include <array>
#include <cmath>

#include "loops.h"
#include "member.h"

namespace {

// The arguments that all updates share. They are checked before anything is written.
template <int kVariables>
class Update {
 public:
  explicit Update(const Member& member)
      : member_(member), gradient_(member.input(kVariables)), ids(member.input(kVariables + 1)) {
    for (int list = 0; list < kVariables; ++list) {
      variables_.push_back(member.variable(list));
      values[list] = variables_[list].data();
      Require(variables_[list].rows() == variables_[0].rows() &&
                  variables_[list].size() == variables_[0].size(),
              "var and its slots do not have the same shape");
    }
    rows = variables_[0].rows();
    width = variables_[0].width();
    gradient = gradient_.data();
    Require(ids.tensor.rank() == 1, "indices must be one-dimensional");
    Require(gradient_.dims() == variables_[0].dims({ids.size}, 1),
            "grad must have a row of var's shape for each index");
    for (int64_t i = 0; i < ids.size; ++i) {
      if (IsInRange(ids[i], rows)) continue;
      throw Failure{"indices[" + std::to_string(i) + "] = " + std::to_string(ids[i]) +
                    " is not in [0, " + std::to_string(rows) + ")"};
    }
  }

  float setting(int number) const { return member_.scalar(kVariables + 2 + number); }

  // Calls `rule(g, variable, slots...)` for each value of each id's row, in the order of the ids.
  template <class Rule>
  void Apply(const Rule& rule) const {
    ForEachPart(member_.threads, ids.size * kVariables, width, [&](Part part, auto width) {
      for (int64_t i = 0; i < ids.size; ++i) {
        if (i + kLookAhead < ids.size && part.owns(ids[i + kLookAhead])) {
          for (float* table : values) Prefetch(table + ids[i + kLookAhead] * width, width);
        }
        if (!part.owns(ids[i])) continue;
        const auto row = [&](int list) { return values[list] + ids[i] * width; };
        const float* g = gradient + i * width;
        if constexpr (kVariables == 1) ApplyToRow(rule, width, g, row(0));
        if constexpr (kVariables == 2) ApplyToRow(rule, width, g, row(0), row(1));
        if constexpr (kVariables == 3) ApplyToRow(rule, width, g, row(0), row(1), row(2));
      }
    });
  }

 private:
  template <class Rule, class Width, class... Value>
  static void ApplyToRow(Rule rule, Width width, const float* g, Value* __restrict... row) {
    for (int64_t k = 0; k < width; ++k) rule(g[k], row[k]...);
  }

  const Member& member_;
  const Tensor gradient_;
  std::vector<Tensor> variables_;

 public:
  const Integers ids;
  std::array<float*, kVariables> values;
  const float* gradient;
  int64_t rows, width;
};

}  // namespace

// The option is 0 to add, 1 to subtract and 2 to assign. Plain SGD is one of the first two.
void Scatter(const Member& member) {
  const Update<1> update(member);
  if (member.option == 0) update.Apply([](float g, float& w) { w += g; });
  if (member.option == 1) update.Apply([](float g, float& w) { w -= g; });
  if (member.option == 2) update.Apply([](float g, float& w) { w = g; });
}

// The option's first bit is for Nesterov, and its second for Keras, whose slot includes the rate.
void Momentum(const Member& member) {
  const Update<2> update(member);
  const float rate = update.setting(0), momentum = update.setting(1);
  const bool is_nesterov = member.option & 1;
  if (member.option & 2) {
    update.Apply([=](float g, float& w, float& velocity) {
      velocity = velocity * momentum - g * rate;
      w += is_nesterov ? velocity * momentum - g * rate : velocity;
    });
  } else {
    update.Apply([=](float g, float& w, float& sum) {
      sum = sum * momentum + g;
      w -= is_nesterov ? rate * g + rate * momentum * sum : rate * sum;
    });
  }
}

// The option says whether there is an epsilon, as in Keras.
void Adagrad(const Member& member) {
  const Update<2> update(member);
  const float rate = update.setting(0), epsilon = member.option ? update.setting(1) : 0;
  if (member.option || update.width == 1) {
    update.Apply([=](float g, float& w, float& squares) {
      squares += g * g;
      w -= rate * g / (std::sqrt(squares) + epsilon);
    });
  } else {  // TensorFlow estimates this reciprocal, with bits that differ between CPUs.
    update.Apply([=](float g, float& w, float& squares) {
      squares += g * g;
      w -= rate * g * (1 / std::sqrt(squares));
    });
  }
}

// The option says whether there is a shrinkage.
void Ftrl(const Member& member) {
  const Update<3> update(member);
  const bool shrinks = member.option;
  const float rate = update.setting(0), l1 = update.setting(1), l2 = update.setting(2);
  const float power = -update.setting(3), shrinkage = shrinks ? update.setting(4) : 0;
  Require(rate > 0, "lr is not a positive scalar: []");
  Require(l1 >= 0, "l1 regularization strength is not a non-negative scalar: []");
  Require(l2 >= 0, "l2 regularization strength is not a non-negative scalar: []");
  Require(power >= 0, "lr_power is not a non-positive scalar: []");
  Require(shrinkage >= 0, "l2 shrinkage regularization strength is not a non-negative scalar: []");

  const auto shrunk = [=](float g, float w) { return shrinks ? g + 2 * shrinkage * w : g; };
  const auto weight = [=](float linear, float root) {
    return (std::max(std::min(linear, l1), -l1) - linear) / (root / rate + 2 * l2);
  };
  const auto on_wide_rows = [&](auto root_of) {
    update.Apply([=](float g, float& w, float& squares, float& linear) {
      const float old_root = root_of(squares), root = root_of(squares += g * g);
      linear += shrunk(g, w) - (root - old_root) / rate * w;
      w = weight(linear, root);
    });
  };
  const auto to_power = [=](float x) { return std::pow(x, power); };
  if (update.width == 1) {  // TensorFlow has another formula for these.
    update.Apply([=](float g, float& w, float& squares, float& linear) {
      const float old_root = to_power(squares), root = to_power(squares += g * g);
      linear = linear + shrunk(g, w) - (root - old_root) / rate * w;
      w = weight(linear, power == 0.5f ? std::sqrt(squares) : root);
    });
  } else if (power == 0.5f) {
    on_wide_rows([](float x) { return std::sqrt(x); });
  } else {
    on_wide_rows(to_power);
  }
}

// Moves only the rows of the ids, which must be distinct.
void LazyAdam(const Member& member) {
  const Update<3> update(member);
  const float rate = update.setting(0), epsilon = update.setting(1);
  const float beta1 = update.setting(2), beta2 = update.setting(3);
  const float gain1 = update.setting(4), gain2 = update.setting(5);
  update.Apply([=](float g, float& w, float& m, float& v) {
    m = beta1 * m + gain1 * g;
    v = beta2 * v + gain2 * (g * g);
    w -= rate * m / (std::sqrt(v) + epsilon);
  });
}

// Moves every row, as TensorFlow's sparse Adam does, but in one pass over the tables.
void Adam(const Member& member) {
  const Update<3> update(member);
  const float rate = update.setting(0), epsilon = update.setting(1);
  const float beta1 = update.setting(2), beta2 = update.setting(3);
  const float gain1 = update.setting(4), gain2 = update.setting(5);
  // Each id with its position, in the order of the table's rows.
  std::vector<std::pair<int64_t, int64_t>> touched(update.ids.size);
  for (int64_t i = 0; i < update.ids.size; ++i) touched[i] = {update.ids[i], i};
  std::sort(touched.begin(), touched.end());

  ForEachPart(member.threads, update.rows * 3, update.width, [&](Part part, int64_t width) {
    Vectorized([&, rate, epsilon, beta1, beta2, gain1, gain2] {
      // A block stays in the first-level cache from its decay until its step.
      const int64_t block = std::max<int64_t>(1, 256 / std::max<int64_t>(1, width));
      const int64_t begin = part.begin(update.rows), end = part.end(update.rows);
      auto next = std::lower_bound(touched.begin(), touched.end(), std::pair(begin, int64_t{0}));
      for (int64_t start = begin; start < end; start += block) {
        const int64_t stop = std::min(start + block, end), size = (stop - start) * width;
        float* __restrict w = update.values[0] + start * width;
        float* __restrict m = update.values[1] + start * width;
        float* __restrict v = update.values[2] + start * width;
        for (int64_t k = 0; k < size; ++k) {
          m[k] *= beta1;
          v[k] *= beta2;
        }
        for (; next != touched.end() && next->first < stop; ++next) {
          const float* g = update.gradient + next->second * width;
          const int64_t offset = (next->first - start) * width;
          for (int64_t k = 0; k < width; ++k) {
            m[offset + k] += g[k] * gain1;
            v[offset + k] += g[k] * gain2 * g[k];  // As Grappler reorders it.
          }
        }
        for (int64_t k = 0; k < size; ++k) w[k] -= rate * m[k] / (std::sqrt(v[k]) + epsilon);
      }
    });
  });
}
