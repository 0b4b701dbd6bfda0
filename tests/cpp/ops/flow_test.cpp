#include "ops/feed_forward/flow.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "support/numbers.h"

namespace runtime {
namespace {

using Kind = Flow::Kind;

// The workers take a piece each in turn.
std::vector<Flow::Piece> all_pieces(Flow& flow, int workers) {
  std::vector<Flow::Reader> readers;
  readers.reserve(workers);
  for (int worker = 0; worker < workers; ++worker) readers.emplace_back(flow, worker);
  std::vector<Flow::Piece> pieces;
  for (bool any = true; std::exchange(any, false);) {
    for (Flow::Reader& reader : readers) {
      const Flow::Piece piece = reader.next();
      if (piece.count > 0) pieces.push_back(piece), any = true;
    }
  }
  return pieces;
}

TEST(FlowTest, GivesEveryPanelOnceAndFreesEachDownAtItsLastGate) {
  Random random;
  for (int trial = 0; trial < 200; ++trial) {
    const auto extent = [&](int least) {
      return Flow::Extent{least + random.below(90), size_t{500} << random.below(10)};
    };
    const Flow::Extent extents[] = {extent(1), trial % 2 == 0 ? Flow::Extent{} : extent(1),
                                    extent(1)};
    const int workers = 1 + random.below(20);
    const int groups = random.below(9);
    std::vector<int> guessed;
    for (int group = groups - 1; group >= 0; group -= 1 + random.below(4))
      guessed.push_back(random.below(3) == 0 ? -1 : group);
    Flow flow(extents[0], extents[1], extents[2]);
    flow.prepare(groups, workers);
    flow.reset(groups, guessed);

    std::map<std::tuple<Kind, int, int>, int> given;
    std::vector<int> ended(groups);
    int freed = 0;
    for (const Flow::Piece& piece : all_pieces(flow, workers)) {
      ASSERT_LE(piece.first + piece.count, extents[static_cast<int>(piece.kind)].panels);
      for (int panel = piece.first; panel < piece.first + piece.count; ++panel)
        ASSERT_EQ((++given[{piece.kind, piece.group, panel}]), 1) << trial;
      if (piece.kind != Kind::kGateUp) continue;
      ASSERT_EQ(piece.first % 2, 0);  // a block of hidden values has one writer
      flow.end(piece, [&] { freed += flow.is_ready(piece.group) ? 0 : 1; });
      ended[piece.group] += piece.count;
      ASSERT_EQ(flow.is_ready(piece.group), ended[piece.group] == extents[0].panels);
    }
    EXPECT_EQ(freed, groups);
    EXPECT_EQ(given.size(), groups * (extents[0].panels + extents[2].panels) + extents[1].panels);
  }
}

TEST(FlowTest, AWorkerFirstTakesWhatItWasDealtOfTheRightGuesses) {
  constexpr int kWorkers = 16;
  Flow flow({48, 36864}, {}, {128, 6912});  // Qwen3-30B's
  flow.prepare(8, kWorkers);
  const std::vector<int> guessed = {5, -1, 2};
  flow.reset(8, guessed);
  Flow::Reader reader(flow, 9);
  for (const int turn : {3, 0}) {  // the two between fall to the wrong guess, and the last to none
    const Flow::Piece dealt = flow.dealt(9, turn);
    const Flow::Piece piece = reader.next();
    EXPECT_EQ(std::tie(piece.group, piece.first, piece.count),
              std::tie(guessed[dealt.group], dealt.first, dealt.count));
  }
  EXPECT_EQ(reader.next().group, 0);
}

TEST(FlowTest, PiecesBeginLongAndEndShort) {
  Flow flow({48, 36864}, {}, {128, 6912});
  flow.prepare(8, 16);
  flow.reset(8, {});
  const std::vector<Flow::Piece> pieces = all_pieces(flow, 16);
  EXPECT_EQ(pieces.front().count, 8);
  EXPECT_TRUE(std::ranges::is_sorted(pieces, {}, &Flow::Piece::kind));
  EXPECT_TRUE(std::all_of(pieces.end() - 32, pieces.end(),
                          [](const Flow::Piece& piece) { return piece.count == 2; }));
}

}  // namespace
}  // namespace runtime
