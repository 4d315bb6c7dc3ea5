// What a pass of the radix sort moves: one element of each column, each from the start of a word.
//
// A pass must check that it ranked its items stably, which holds if their marks never fall from one
// slot to the next. A mark's top byte is the item's digit. Most items carry their mark as a further
// word, whose rest is their number in the tile. Two kinds with a lone short key are kSelfMarked:
// - If it has a short position, its mark is the digits sorted so far, above that position.
// - If it is only a key, its mark is those digits. Keys with equal marks may then trade places, as
//   later passes part them unless they tie. The caller must keep the order of those that tie with
//   keys of other bits.
#pragma once

#include "sort/sort_keys.cuh"

namespace jax_scan {

template <class Config>
class RadixItem {
  using Keys = typename Config::Keys;
  using Columns = typename Config::Columns;

 public:
  static constexpr int kWords = Columns::words_before(Columns::kCount);
  static constexpr bool kIsBare = Columns::kCount == 1 && Keys::kDigits <= 4;
  static constexpr bool kSelfMarked =
      kIsBare || (Keys::kCount == 1 && Keys::kDigits <= 4 && Config::kWritesIndices &&
                  sizeof(typename Config::Position) == 4);
  using Mark = Either<kSelfMarked && !kIsBare, u64, u32>;

  // Room for kSlots items in shared memory. Each piece of an item lies in an array of its own.
  template <int kSlots>
  class Shelf {
    static constexpr int kStaged = kWords + !kSelfMarked, kPieceWords = kStaged % 2 ? 1 : 2;
    using Piece = Chunk<4 * kPieceWords>;

   public:
    void put(u32 slot, const RadixItem& item) {
#pragma unroll
      for (int i = 0; i < kStaged; i += kPieceWords) {
        pieces_[i / kPieceWords][slot] = item.template at<Piece>(i);
      }
    }
    RadixItem get(u32 slot) const {
      RadixItem item;
#pragma unroll
      for (int i = 0; i < kStaged; i += kPieceWords) item.set_at(i, pieces_[i / kPieceWords][slot]);
      return item;
    }

   private:
    Piece pieces_[kStaged / kPieceWords][kSlots];
  };

  template <class Element>
  Element get(int column) const {
    return at<Element>(Columns::words_before(column));
  }
  template <class Element>
  void set(int column, Element element) {
    set_at(Columns::words_before(column), element);
  }
  template <class Key>
  typename Key::Type key(Key, int column) const {
    return bit_cast<typename Key::Type>(get<Chunk<Key::kBytes>>(column));
  }

  RadixItem marked(u32 digit, u32 number) const {
    RadixItem item = *this;
    item.words_[kWords] = digit << 24 | number;
    return item;
  }
  // `digit` is the number of the one that this pass sorts by.
  Mark mark(int digit) const {
    if constexpr (kSelfMarked) {
      const typename Keys::First first;
      const u32 sorted = first.digits(key(first, 0), 0) << (24 - 8 * digit);
      return kIsBare ? sorted : u64(sorted) << 32 | words_[kWords - 1];
    } else {
      return words_[kWords];
    }
  }

 private:
  template <class Element>
  Element at(int word) const {
    Element element;
#pragma unroll
    for (int i = 0; i < kWordsOf<Element>; ++i) element.units[i] = words_[word + i];
    return element;
  }
  template <class Element>
  void set_at(int word, Element element) {
#pragma unroll
    for (int i = 0; i < kWordsOf<Element>; ++i) words_[word + i] = element.units[i];
  }

  u32 words_[kWords + 1] = {};
};

}  // namespace jax_scan
