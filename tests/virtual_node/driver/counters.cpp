// Counts of what this process did. What PyTorch makes through the runtime API is counted apart.
#include <map>

#include "node.h"

namespace {

auto &counter_mutex = immortal<std::mutex>();
auto &counters = immortal<std::map<std::string, std::atomic<long>>>();

}  // namespace

std::atomic<long> &counter(const std::string &name) {
    std::lock_guard lock(counter_mutex);
    return counters[name];
}

const char *count_created(const char *kind) {
    std::string name = std::string(inside_runtime ? "runtime_" : "") + kind;
    std::lock_guard lock(counter_mutex);
    counters["total " + name]++;
    auto live = counters.try_emplace("live " + name).first;
    live->second++;
    return live->first.c_str();
}

void count_destroyed(const char *token) { counter(token)--; }

// Lines of "group name value", valid until this thread's next call.
VN_EXPORT const char *vn_counters() {
    thread_local std::string text;
    text.clear();
    std::lock_guard lock(counter_mutex);
    for (auto &[name, value] : counters) text += name + " " + std::to_string(value) + "\n";
    return text.c_str();
}
