#pragma once

#include <xxhash.h>
// Where the library was built with it, this makes the same calls use the widest vectors.
#if defined(__x86_64__) && __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>
#endif
