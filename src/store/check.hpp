#pragma once

#include "store/folder.hpp"
#include "store/pack.hpp"

// Finding damage, and mending what parity can.
namespace tensorkeep::store {

/// Checks steps, and reads each pack once however many of them need it.
class Checker {
 public:
  Checker(const Folder& folder, IndexPtr index) : folder_(folder), index_(std::move(index)) {}

  /// Why a step of the index does not load, or nothing. One that is pruned meanwhile is not
  /// damaged.
  std::string damage_of(const Step& step);

  struct PackDamage {
    std::map<std::size_t, std::size_t> mendable{};  ///< By piece, how many sectors.
    bool has_loss = false;
  };

  /// Of the packs that those steps need.
  const std::map<PackId, PackDamage>& packs() const { return packs_; }

 private:
  void check(const Index& index, const Part& part);
  const PackDamage& scan(const PackId& id, const PackInfo& info);

  const Folder& folder_;
  IndexPtr index_;
  OpenPacks open_;  ///< Those of the last part, which the next mostly shares.
  std::map<PackId, PackDamage> packs_;
};

/// Whether every file that a step needs is there. `names` are those of packs/, in order.
bool has_its_files(const Folder& folder, const Index& index, const Step& step,
                   const std::vector<std::string>& names);

std::optional<std::int64_t> newest_good_step(const Folder& folder, std::int64_t besides);

/// Throws CorruptError if the files of packs/ show that the index is not the store's newest, as in
/// a copy that is half done. `names` must have been listed before the index was read.
void require_whole_index(const Folder& folder, const std::vector<std::string>& names,
                         const Index& index);

/// Store::verify() and Store::repair().
std::vector<StepDamage> verify(const Folder& folder, std::optional<std::int64_t> only_step);
RepairReport repair(const Folder& folder);

}  // namespace tensorkeep::store
