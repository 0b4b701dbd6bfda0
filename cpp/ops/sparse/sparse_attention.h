#pragma once

#include <memory>
#include <vector>

#include "ops/attention/tiled_attention.h"
#include "ops/sparse/choice.h"

namespace runtime {

// Attention of each token to a list of its own: the rows of one cache, within the window if there
// is one, and then of a second if there is one. `choices`, if set, thin the last of them.
//
// A token's heads share each gathering of 64 rows, which counts as a page. The second list's pages
// are numbered from kSecondList and the first's end there, so the root of the tree joins the two.
class SparseAttention : public TiledAttention {
 public:
  // Serves the rows from `first_position`. With a `block`, each sequence has so many rows, and all
  // see the first cache's window before them, and each other in the second cache.
  SparseAttention(std::vector<HeadPart> query, int heads, float scale,
                  std::vector<std::shared_ptr<CachedKeys>> sources, ActivationsPtr choices,
                  ChoiceRule rule, int first_position, ActivationsPtr partials,
                  ActivationsPtr output, AttentionExtras extras = {}, int content = 0,
                  int block = 0);

 private:
  static constexpr int kSecondList = AttentionJob::kAllPages / 2;

  struct List;
  // The pages of one list that lie among some of a job's.
  struct Part {
    int origin;  // the number of the list's first page
    int first;
    int end;
  };

  void list_jobs(const Step& step, std::vector<AttentionJob>& jobs) const override;
  bool lists_jobs_like(const TiledAttention& other) const override;
  size_t source_scratch_bytes() const override;
  void attend(const Step& step, const Tile& tile, int first_page, int end_page,
              Workspace& work) const override;
  Cost attend_cost(const Tile& tile, int first_page, int end_page) const override;

  List list_of(size_t source, int row, int position) const;
  static Part part_of(const AttentionJob& job, size_t source, int first_page, int end_page);
  void attend_list(const Step& step, const Tile& tile, size_t index, const Part& part,
                   float* softmaxes, Workspace& work) const;

  std::vector<std::shared_ptr<CachedKeys>> sources_;
  ActivationsPtr choices_;
  ChoiceRule rule_;
  int first_position_;
  int block_;
};

}  // namespace runtime
