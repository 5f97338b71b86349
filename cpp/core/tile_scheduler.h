// The order in which a persistent matmul computes its tiles.
//
// Rows of tiles are put in the order in which their data arrives or is wanted. Two consecutive rows
// make a pair, computed by the two blocks of a cluster, which share their tile of B. An item is one
// column of one pair. Items go down a band of pairs before they move to the next column, so that
// the tiles that are computed at the same time share their operands in the L2 cache.
#pragma once

#include "platform/portable.h"

namespace jaxreduce {

enum class RowOrder {
  kFromPivot,    // from row `first` on, wrapping around
  kOwnFirst,     // the chunk `first`; then a row of each other chunk in turn
  kInterleaved,  // a row of each chunk in turn
};

struct TileScheduler {
  RowOrder order;
  int rows;  // of tiles
  int columns;
  int band;    // in pairs
  int first;   // see RowOrder
  int chunks;  // the rows are this many equal chunks, one for each rank
  int run;     // they take turns, each with this many rows

  struct Tile {
    int row;  // `rows` for the second half of an odd last pair
    int column;
  };

  JR_INLINE int pairs() const { return (rows + 1) / 2; }
  JR_INLINE int items() const { return pairs() * columns; }
  JR_INLINE int chunk_rows() const { return rows / chunks; }

  // The chunk of a row, and its place in there.
  JR_INLINE int ChunkOf(int row) const { return row / run % chunks; }
  JR_INLINE int PlaceOf(int row) const { return row / (run * chunks) * run + row % run; }

  // The tile of `item` that is the `half`-th of its pair.
  JR_INLINE Tile At(int item, int half) const {
    const int first_pair = item / (band * columns) * band;
    const int height = pairs() - first_pair < band ? pairs() - first_pair : band;
    const int within = item - first_pair * columns;
    return {Row(2 * (first_pair + within % height) + half), within / height};
  }

  // The first item that reads this place of another rank's chunk.
  JR_INLINE int FirstReader(int place) const {
    const bool own_first = order == RowOrder::kOwnFirst;
    const int pair = (own_first * chunk_rows() + place * (chunks - own_first)) / 2;
    return pair / band * band * columns + pair % band;
  }

  // With kInterleaved: how many items it takes to finish the first `count` rows of every chunk.
  JR_INLINE int ItemsFor(int count) const {
    const int bands = (count * chunks + 2 * band - 1) / (2 * band);
    return (bands * band < pairs() ? bands * band : pairs()) * columns;
  }

 private:
  JR_INLINE int Row(int position) const {
    if (position >= rows) return rows;
    if (order == RowOrder::kFromPivot) return (first + position) % rows;
    if (order == RowOrder::kInterleaved) return RowAt(position % chunks, position / chunks);
    if (position < chunk_rows()) return RowAt(first, position);
    const int later = position - chunk_rows(), peers = chunks - 1;
    return RowAt((first + 1 + later % peers) % chunks, later / peers);
  }

  JR_INLINE int RowAt(int chunk, int place) const {
    return (place / run * chunks + chunk) * run + place % run;
  }
};

}  // namespace jaxreduce
