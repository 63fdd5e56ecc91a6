// Keeps memory alive until the GPU work that uses it is done.
#pragma once

#include "core/launch.h"

namespace kv::cuda {

// Ends a call: frees its scratch memory in stream order, and keeps what it holds until the stream has passed
// this point; under capture, until the graph and its instances have been destroyed and have finished.
// `owner`, if not null, is kept too, and handed back by collect(). Returns whether it was kept.
//
// A graph that holds anything takes about 2 us longer for each replay. So under capture the owner should have
// only what the caller can't keep, and a TableDeleter's memory is kept for good instead.
bool finish(Launch& launch, void* owner);

// Releases what finished work held, and appends its owners. It does not wait.
void collect(std::vector<void*>& owners);

// Whether collect() could find anything.
bool has_pending();

// Makes a stream wait for all the work that holds an owner.
void order_after_pending(int device, void* stream, const char* op);

// Frees memory from memory_pool() that no work uses any more, at the next collect(). Safe anywhere.
void discard_pooled(int device, void* address);

// Deletes a cache's small table in that way, unless a graph may read it.
struct TableDeleter {
  int device;
  bool is_captured = false;

  void operator()(void* address) const {
    if (!is_captured) discard_pooled(device, address);
  }
};

}  // namespace kv::cuda
