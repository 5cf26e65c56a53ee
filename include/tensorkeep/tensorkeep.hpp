#pragma once

// All of the public API but libtorch.hpp. docs/cpp.md is its manual.
#include "tensorkeep/build.hpp"
#include "tensorkeep/checkpoint.hpp"
#include "tensorkeep/convert.hpp"
#include "tensorkeep/error.hpp"
#include "tensorkeep/file.hpp"
#include "tensorkeep/inspect.hpp"
#include "tensorkeep/io.hpp"
#include "tensorkeep/match.hpp"
#include "tensorkeep/progress.hpp"
#include "tensorkeep/read.hpp"
#include "tensorkeep/report.hpp"
#include "tensorkeep/select.hpp"
#include "tensorkeep/store.hpp"
#include "tensorkeep/text.hpp"
#include "tensorkeep/walk.hpp"
