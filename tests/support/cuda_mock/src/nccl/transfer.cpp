// Moves the bytes of a group of calls through the pipes, on the thread of their stream.
//
// Each piece travels as a message that begins with a label of the call. The receiver compares that
// with its own, so calls that do not match are noticed, where NCCL might hang or mix up their data.
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>

#include "communicator.h"

namespace {

using mock::Call;
using mock::Piece;
using mock::Pipe;

constexpr size_t kLabelBytes = 64;  // which also keeps the elements after it aligned

std::string label_of(const Call& call) {
  std::string label(kLabelBytes, '\0');
  snprintf(label.data(), kLabelBytes, "%s of %zu, type %d, op %d", call.kind, call.count, call.type,
           call.op);
  return label;
}

struct Message {
  std::string label;
  std::string bytes;  // the sender's label, and then the piece
  size_t moved = 0;

  bool is_complete() const {
    return moved == bytes.size();
  }
  bool has_wrong_label() const {
    return moved >= kLabelBytes && !bytes.starts_with(label);
  }
  const char* piece() const {
    return bytes.data() + kLabelBytes;
  }
};

// These two move what fits without waiting, and return how many bytes that was.

size_t write_some(Pipe& pipe, Message& message) {
  const size_t offset = pipe.written % Pipe::kBytes;
  const size_t room = Pipe::kBytes - (pipe.written - pipe.read);
  const size_t bytes =
      std::min({room, Pipe::kBytes - offset, message.bytes.size() - message.moved});
  memcpy(pipe.bytes + offset, message.bytes.data() + message.moved, bytes);
  pipe.written += bytes;
  message.moved += bytes;
  return bytes;
}

size_t read_some(Pipe& pipe, Message& message) {
  const size_t offset = pipe.read % Pipe::kBytes;
  const size_t ready = pipe.written - pipe.read;
  const size_t bytes =
      std::min({ready, Pipe::kBytes - offset, message.bytes.size() - message.moved});
  memcpy(message.bytes.data() + message.moved, pipe.bytes + offset, bytes);
  pipe.read += bytes;
  message.moved += bytes;
  return bytes;
}

// A pipe's messages go in order, and all pipes advance together. So a group cannot block itself.
class Exchange {
 public:
  explicit Exchange(const std::vector<Call>& calls) : calls_(calls) {
    for (const Call& call : calls) {
      add(call);
    }
  }

  // Returns false if the messages will never all be there.
  bool run() {
    while (!outgoing_.empty() || !incoming_.empty()) {
      const size_t moved = advance(outgoing_, write_some) + advance(incoming_, read_some);
      if (has_failed_ || is_aborted()) {
        return false;
      }
      if (moved == 0) {
        usleep(50);
      }
    }
    return true;
  }

  void deliver() const {
    auto message = received_.begin();
    for (const Call& call : calls_) {
      std::vector<const char*> pieces;
      for (size_t i = 0; i < call.receives.size(); ++i, ++message) {
        pieces.push_back(message->piece());
      }
      deliver(call, pieces);
    }
  }

 private:
  using Queues = std::map<Pipe*, std::deque<Message*>>;

  void add(const Call& call) {
    const std::string label = label_of(call);
    auto& pipes = call.comm->shared->pipes;
    for (const Piece& piece : call.sends) {
      sent_.push_back({label, label});
      sent_.back().bytes.append(mock::on_host(piece.address), piece.bytes);
      outgoing_[&pipes[call.comm->rank][piece.peer]].push_back(&sent_.back());
    }
    for (const Piece& piece : call.receives) {
      received_.push_back({label, std::string(kLabelBytes + piece.bytes, '\0')});
      incoming_[&pipes[piece.peer][call.comm->rank]].push_back(&received_.back());
    }
  }

  size_t advance(Queues& queues, size_t (*move_some)(Pipe&, Message&)) {
    size_t moved = 0;
    for (auto& [pipe, queue] : queues) {
      Message& message = *queue.front();
      moved += move_some(*pipe, message);
      if (message.has_wrong_label()) {
        const std::string own = message.label.c_str();  // without the padding
        mock::fail_device("NCCL's " + own + " met " + message.bytes.substr(0, kLabelBytes).c_str());
        has_failed_ = true;
      }
      if (message.is_complete()) {
        queue.pop_front();
      }
    }
    std::erase_if(queues, [](const auto& entry) { return entry.second.empty(); });
    return moved;
  }

  bool is_aborted() const {
    return std::ranges::any_of(calls_,
                               [](const Call& call) { return call.comm->is_closed.load(); });
  }

  static void deliver(const Call& call, const std::vector<const char*>& pieces) {
    if (call.op == mock::kNoReduction) {
      for (size_t i = 0; i < pieces.size(); ++i) {
        memcpy(mock::on_host(call.receives[i].address), pieces[i], call.receives[i].bytes);
      }
    } else if (!pieces.empty()) {
      mock::reduce(call.type, call.op, pieces, call.count, mock::on_host(call.receives[0].address));
    }
  }

  const std::vector<Call>& calls_;
  std::deque<Message> sent_;  // a deque, since the queues point into it
  std::deque<Message> received_;
  Queues outgoing_;
  Queues incoming_;
  bool has_failed_ = false;
};

}  // namespace

// As NCCL's kernel does, an aborted transfer leaves its outputs unwritten and reports no error.
void mock::transfer(const std::vector<Call>& calls) {
  Exchange exchange(calls);
  if (exchange.run()) {
    exchange.deliver();
  }
}
