#include "address_space.h"

#include <pthread.h>

#include <map>

namespace {

auto &region_mutex = immortal<std::mutex>();
auto &regions = immortal<std::map<uint64_t, Region>>();  // by end
// Spinning kernels would starve a writer under the default policy.
pthread_rwlock_t use_lock = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
uint64_t region_generation = 1;

template <class Change>
void change_region(uint64_t start, Change change) {
    pthread_rwlock_wrlock(&use_lock);
    {
        std::lock_guard lock(region_mutex);
        change(regions.upper_bound(start));
    }
    region_generation++;
    pthread_rwlock_unlock(&use_lock);
}

}  // namespace

MemoryInUse::MemoryInUse() {
    pthread_rwlock_rdlock(&use_lock);
    generation = region_generation;
}

MemoryInUse::~MemoryInUse() { pthread_rwlock_unlock(&use_lock); }

void add_region(const Region &region) {
    std::lock_guard lock(region_mutex);
    regions.emplace(region.end, region);
}

void remove_region(uint64_t start) {
    change_region(start, [](auto found) {
        count_destroyed(found->second.counted);
        regions.erase(found);
    });
}

void set_region_access(uint64_t start, int device, bool readable, bool writable) {
    change_region(start, [&](auto found) {
        Region &region = found->second;
        region.readable = (region.readable & ~(1u << device)) | readable << device;
        region.writable = (region.writable & ~(1u << device)) | writable << device;
    });
}

std::optional<Region> find_region(uint64_t address) {
    std::lock_guard lock(region_mutex);
    auto found = regions.upper_bound(address);
    if (found == regions.end() || address < found->second.start) return std::nullopt;
    Region region = found->second;
    if (region.kind == Region::allocation) {
        for (int index = 0; index < MAX_DEVICES; index++)
            region.readable |= (device_by_index(index)->enabled_peers >> region.owner & 1) << index;
        region.writable = region.readable;
    }
    return region;
}

std::vector<Region> regions_within(uint64_t start, uint64_t end) {
    std::lock_guard lock(region_mutex);
    std::vector<Region> result;
    for (auto next = regions.upper_bound(start); next != regions.end() && next->second.start < end; ++next)
        result.push_back(next->second);
    return result;
}
