#pragma once

#include <algorithm>

namespace kv {

// A list of at most N plain items, kept in place: planning a call allocates nothing for it, and copying it
// costs only the items in use.
template <class T, int N>
class InlineVector {
 public:
  InlineVector() {}
  InlineVector(const InlineVector& other) : count_(other.count_) {
    std::copy_n(other.items_, count_, items_);
  }
  InlineVector& operator=(const InlineVector& other) {
    count_ = other.count_;
    std::copy_n(other.items_, count_, items_);
    return *this;
  }

  int size() const { return count_; }
  T& operator[](int index) { return items_[index]; }
  const T& operator[](int index) const { return items_[index]; }
  T* begin() { return items_; }
  T* end() { return items_ + count_; }
  const T* begin() const { return items_; }
  const T* end() const { return items_ + count_; }

  void push_back(const T& item) { items_[count_++] = item; }
  void truncate(int count) { count_ = count; }
  void insert(int index, const T& item) {
    push_back(item);
    move_to(count_ - 1, index);
  }
  void erase(int index) {
    std::copy(items_ + index + 1, end(), items_ + index);
    --count_;
  }
  // Moves an item towards the front, and keeps the order of the others.
  void move_to(int from, int to) {
    T item = items_[from];
    std::copy_backward(items_ + to, items_ + from, items_ + from + 1);
    items_[to] = item;
  }

 private:
  int count_ = 0;
  T items_[N];
};

}  // namespace kv
