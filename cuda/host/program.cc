#include "program.h"

#include <algorithm>
#include <array>
#include <sstream>
#include <stdexcept>
#include <string>

namespace jax_scan {
namespace {

// Brackets hold the words that follow the opcode; after them, what it pops, deepest first.
enum Opcode : int64_t {
  kConstant = 0,   // [value]
  kDimension = 1,  // [buffer, axis]
  kAddress = 2,    // [buffer]
  kBytes = 3,      // [buffer]
  kPass = 4,       // the innermost repeat's count so far
  kCeilLog2 = 5,   // a
  kAdd = 6,        // a b, and likewise down to kLessEqual
  kSubtract = 7,
  kMultiply = 8,
  kDivide = 9,
  kRemainder = 10,
  kShiftLeft = 11,
  kMinimum = 12,
  kLessEqual = 13,
  kRequire = 14,      // [message] condition
  kFill = 15,         // [buffer, byte] offset bytes
  kLaunch = 16,       // [kernel, argument count] blocks threads shared_bytes arguments...
  kRepeat = 17,       // [length of the body that follows] passes
  kCopy = 18,         // [from, to], two buffers of one size, which may be the same
  kSharedBytes = 19,  // the most that a block of this GPU may have
};

constexpr size_t kMaxArguments = 512;  // CUDA allows 4 KiB of parameters
constexpr int64_t kMaxBlocks = 0x7fffffff;

void expect(bool condition) {
  if (!condition) {
    throw std::runtime_error(
        "this launch program is damaged, or comes from a newer jax_scan; upgrade the package");
  }
}

int64_t arithmetic(int64_t opcode, int64_t a, int64_t b) {
  switch (opcode) {
    case kAdd:
      return a + b;
    case kSubtract:
      return a - b;
    case kMultiply:
      return a * b;
    case kDivide:
    case kRemainder:
      expect(a >= 0 && b > 0);
      return opcode == kDivide ? a / b : a % b;
    case kShiftLeft:
      expect(a >= 0 && b >= 0 && b < 63);
      return a << b;
    case kMinimum:
      return std::min(a, b);
    default:
      expect(opcode == kLessEqual);
      return a <= b;
  }
}

struct Machine {
  const Program& program;
  const std::vector<Buffer>& buffers;
  const std::vector<Function>& kernels;
  const Driver& driver;
  Stream stream;
  std::vector<int64_t> stack = {};
  size_t position = 0;

  int64_t read() {
    expect(position < program.size);
    return program.words[position++];
  }

  size_t read_below(size_t limit) {
    const size_t value = read();
    expect(value < limit);
    return value;
  }

  const Buffer& read_buffer() { return buffers[read_below(buffers.size())]; }

  int64_t pop() {
    expect(!stack.empty());
    const int64_t value = stack.back();
    stack.pop_back();
    return value;
  }

  int64_t evaluate(int64_t opcode, int64_t pass) {
    switch (opcode) {
      case kConstant:
        return read();
      case kDimension: {
        const Buffer& buffer = read_buffer();
        return buffer.dimensions[read_below(buffer.rank)];
      }
      case kAddress:
        return read_buffer().address;
      case kBytes:
        return read_buffer().bytes;
      case kPass:
        return pass;
      case kSharedBytes:
        return driver.current_device().shared_bytes;
      case kCeilLog2: {
        const int64_t value = pop();
        return value <= 1 ? 0 : 64 - __builtin_clzll(value - 1);
      }
      default: {
        const int64_t b = pop(), a = pop();
        return arithmetic(opcode, a, b);
      }
    }
  }

  void require() {
    const size_t index = read_below(program.messages.size());
    if (pop()) return;
    std::istringstream lines{std::string(program.messages)};
    std::string message;
    for (size_t i = 0; i <= index; ++i) std::getline(lines, message);
    throw std::runtime_error(message);
  }

  void fill() {
    const Buffer& buffer = read_buffer();
    const uint8_t value = read_below(256);
    const int64_t bytes = pop(), offset = pop();
    expect(offset >= 0 && bytes >= 0 && bytes <= buffer.bytes - offset);
    if (bytes > 0) driver.fill(stream, buffer.address + offset, value, bytes);
  }

  void copy() {
    const Buffer& from = read_buffer();
    const Buffer& to = read_buffer();
    expect(from.bytes == to.bytes);
    if (from.address != to.address) driver.copy(stream, from.address, to.address, to.bytes);
  }

  void launch() {
    const Function kernel = kernels[read_below(kernels.size())];
    // A kernel takes one struct, all of whose fields are 8 bytes wide.
    std::array<int64_t, kMaxArguments> argument{};
    for (size_t i = read_below(kMaxArguments + 1); i-- > 0;) argument[i] = pop();
    const int64_t shared_bytes = pop(), threads = pop(), blocks = pop();
    if (blocks > kMaxBlocks) {
      throw std::runtime_error("the array needs " + std::to_string(blocks) +
                               " blocks, more than CUDA can launch; split the batch");
    }
    if (blocks > 0) driver.launch(stream, kernel, blocks, threads, shared_bytes, argument.data());
  }

  void repeat() {
    const size_t length = read_below(program.size), body = position;
    for (int64_t pass = 0, passes = pop(); pass < passes; ++pass) {
      position = body;
      run(body + length, pass);
    }
    position = body + length;
  }

  void run(size_t end, int64_t pass) {
    while (position < end) {
      switch (const int64_t opcode = read()) {
        case kRequire:
          require();
          break;
        case kFill:
          fill();
          break;
        case kCopy:
          copy();
          break;
        case kLaunch:
          launch();
          break;
        case kRepeat:
          repeat();
          break;
        default:
          stack.push_back(evaluate(opcode, pass));
      }
    }
  }
};

}  // namespace

void run_program(const Program& program, const std::vector<Buffer>& buffers,
                 const std::vector<Function>& kernels, const Driver& driver, Stream stream) {
  Machine{program, buffers, kernels, driver, stream}.run(program.size, 0);
}

}  // namespace jax_scan
