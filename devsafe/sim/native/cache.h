// What a process has reserved of each card. As in torch's allocator, freed memory stays with its stream.
#pragma once

#include <fcntl.h>

#include <list>
#include <map>

#include "state.h"

namespace sim {

// The table that all processes share. A process writes only its own slot, so a kill cannot corrupt it.
struct Ledger {
  int fd, slot;
  int64_t *held, *peaks, capacity;

  bool alive(int other) const {
    struct flock probe = {};
    probe.l_type = F_WRLCK, probe.l_start = other, probe.l_len = 1;
    return other == slot || (fcntl(fd, F_GETLK, &probe) == 0 && probe.l_type != F_UNLCK);
  }

  int64_t total(int64_t card, bool living_only) const {
    int64_t sum = 0;
    for (int other = 0; other < kSlots; ++other) {
      int64_t nbytes = held[card * kSlots + other];
      if (!living_only || (nbytes && alive(other))) sum += nbytes;
    }
    return sum;
  }

  void add(int64_t card, int64_t nbytes) { __atomic_fetch_add(&held[card * kSlots + slot], nbytes, __ATOMIC_SEQ_CST); }

  bool take(int64_t card, int64_t nbytes) {
    add(card, nbytes);
    int64_t peak = peaks[card];
    if (total(card, false) <= peak) return true;  // the usual case needs no system call
    int64_t now = total(card, true);
    if (now > capacity) return add(card, -nbytes), false;
    while (now > peak && !__atomic_compare_exchange_n(&peaks[card], &peak, now, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {}
    return true;
  }
};
inline Ledger ledger;

struct Figure {  // Figure in driver.py
  int64_t current = 0, peak = 0, allocated = 0;

  void add(int64_t change) {
    peak = std::max(peak, current += change);
    allocated += std::max<int64_t>(change, 0);
  }
};

struct Usage {  // Usage in driver.py
  Figure bytes, blocks, reserved, segments;
  int64_t limit = INT64_MAX, contexts = 0, retries = 0;
};
inline Usage usage[kMaxCards];

// Tensors are packed into segments of torch's sizes. A segment is charged only for as much as it has ever held, and
// has no positions, so a small card stays usable and nothing fragments.
struct Segment {
  int64_t size, reserved = 0, used = 0;
};

inline int64_t rounded(int64_t nbytes, int64_t unit = 512) { return (nbytes + unit - 1) / unit * unit; }
inline bool is_small(int64_t nbytes) { return nbytes <= 1 << 20; }
inline int64_t segment_size(int64_t nbytes) {
  return is_small(nbytes) ? 2 << 20 : nbytes < 10 << 20 ? 20 << 20 : rounded(nbytes, 2 << 20);
}

// A graph's capture allocates from a pool of its own. Everything else is in pool 0.
inline thread_local int64_t current_pool = 0;

// Used under blocks_mutex.
class Cache {
 public:
  std::map<int64_t, int> graphs_by_pool;

  // Null if there is no room. Only with `may_add` is a new segment begun.
  Segment* take(c10::DeviceIndex index, int64_t nbytes, bool may_add) {
    auto& segments = segments_[{index, current_pool, current_stream[index], is_small(nbytes)}];
    auto growth = [&](const Segment& segment) { return std::max<int64_t>(segment.used + nbytes - segment.reserved, 0); };
    auto cost = [&](const Segment& segment) { return std::pair(growth(segment), segment.size - segment.used); };
    Segment* best = nullptr;
    for (Segment& segment : segments) {
      if (segment.used + nbytes <= segment.size && (!best || cost(segment) < cost(*best))) best = &segment;
    }
    if (!best && !may_add) return nullptr;
    int64_t more = best ? growth(*best) : nbytes;
    if (more && (usage[index].reserved.current + more > usage[index].limit || !ledger.take(card_at[index], more))) return nullptr;
    if (!best) {
      best = &segments.emplace_back(Segment{segment_size(nbytes)});
      usage[index].segments.add(1);
    }
    best->reserved += more;
    best->used += nbytes;
    usage[index].reserved.add(more);
    return best;
  }

  // Gives back to the card what no tensor uses and no graph may need.
  void empty(c10::DeviceIndex index) {
    for (auto& [key, segments] : segments_) {
      if (std::get<0>(key) != index || graphs_by_pool.contains(std::get<1>(key))) continue;
      for (Segment& segment : segments) {
        int64_t unused = std::exchange(segment.reserved, segment.used) - segment.used;
        ledger.add(card_at[index], -unused);
        usage[index].reserved.add(-unused);
      }
      usage[index].segments.add(-int64_t(segments.remove_if([](Segment& segment) { return !segment.used; })));
    }
    std::erase_if(segments_, [](auto& entry) { return entry.second.empty(); });
  }

 private:
  std::map<std::tuple<c10::DeviceIndex, int64_t, c10::StreamId, bool>, std::list<Segment>> segments_;
};
inline auto& cache = *new Cache;

}  // namespace sim
