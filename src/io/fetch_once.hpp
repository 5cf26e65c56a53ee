#pragma once

#include "tensorkeep/io.hpp"

namespace tensorkeep {

/// `folder`, whose remote files keep what is read from them in a temporary file, for as long as
/// they are open and the disk has room. Unlike read_ahead(), this fetches nothing more.
DirectoryPtr fetching_once(DirectoryPtr folder);

}  // namespace tensorkeep
