#include "formats/pickle/reader.hpp"

#include <array>
#include <bit>

#include <fmt/format.h>

#include "formats/pickle/literals.hpp"
#include "formats/pickle/look_ahead.hpp"
#include "formats/pickle/opcodes.hpp"
#include "formats/pickle/python_types.hpp"
#include "formats/pickle/recycler.hpp"
#include "value/numpy.hpp"

namespace tensorkeep {
namespace {

class PickleMachine {
 public:
  PickleMachine(Cursor& input, Graph& graph, const PickleHooks& hooks)
      : input_(input),
        graph_(graph),
        hooks_(hooks),
        start_(input.position()),
        own_budget_(input.remaining()),
        recycler_(graph) {}

  Node* run() {
    std::size_t instructions = 0;
    for (Op op = next_op(); op != Op::Stop; op = next_op()) {
      if (!push_literal(op) && !fill_container(op) && !make_object(op) && !move_values(op)) {
        damaged(fmt::format("it has the unknown opcode 0x{:02x}", static_cast<unsigned>(op)));
      }
      // Few pickles get this far, and only those pay for a look ahead.
      constexpr std::size_t kLongPickle = 1'000'000;
      if (++instructions == kLongPickle) check_pickle_length(input_);
    }
    if (stack_.size() != 1 || !marks_.empty()) damaged("it stops before its value is complete");
    return stack_.back();
  }

 private:
  // Each of the next four functions carries out `op` and returns true if it is of its group.

  bool push_literal(Op op) {
    switch (op) {
      case Op::None: push_shared(none_, None{}); break;
      case Op::NewTrue: push_shared(true_, true); break;
      case Op::NewFalse: push_shared(false_, false); break;
      case Op::BinInt1: {
        const auto value = input_.number<std::uint8_t>();
        push_shared(small_integers_[value], std::int64_t{value});
        break;
      }
      case Op::BinInt2: push(std::int64_t{input_.number<std::uint16_t>()}); break;
      case Op::BinInt: push(std::int64_t{input_.number<std::int32_t>()}); break;
      case Op::Long1: push_integer(counted<std::uint8_t>()); break;
      case Op::Long4: push_integer(counted<std::uint32_t>()); break;
      case Op::Int:
      case Op::Long: push_decimal(input_.line()); break;
      case Op::Float: push(parse_float(input_.line())); break;
      case Op::BinFloat:
        push(std::bit_cast<double>(__builtin_bswap64(input_.number<std::uint64_t>())));
        break;
      case Op::String: push(Text{parse_string_literal(input_.line()), true}); break;
      case Op::ShortBinString: push(Text{counted<std::uint8_t>(), true}); break;
      case Op::BinString: push(Text{counted<std::uint32_t>(), true}); break;
      case Op::Unicode: push(Text{parse_raw_unicode(input_.line())}); break;
      case Op::ShortBinUnicode: push(Text{counted<std::uint8_t>()}); break;
      case Op::BinUnicode: push_text(input_.number<std::uint32_t>()); break;
      case Op::BinUnicode8: push_text(input_.number<std::uint64_t>()); break;
      case Op::ShortBinBytes: push(Bytes{counted<std::uint8_t>()}); break;
      case Op::BinBytes: push_bytes(input_.number<std::uint32_t>(), false); break;
      case Op::BinBytes8: push_bytes(input_.number<std::uint64_t>(), false); break;
      case Op::ByteArray8: push_bytes(input_.number<std::uint64_t>(), true); break;
      default: return false;
    }
    return true;
  }

  bool fill_container(Op op) {
    switch (op) {
      case Op::EmptyTuple: push_shared(empty_tuple_, Tuple{}); break;
      case Op::Tuple1: push(Tuple{pop_many(1)}); break;
      case Op::Tuple2: push(Tuple{pop_many(2)}); break;
      case Op::Tuple3: push(Tuple{pop_many(3)}); break;
      case Op::Tuple: push(Tuple{pop_to_mark()}); break;
      case Op::EmptyList: push(List{}); break;
      case Op::List: push(List{pop_to_mark()}); break;
      case Op::Append: append(pop_many(1)); break;
      case Op::Appends: append(pop_to_mark()); break;
      case Op::EmptyDict: push(Dict{}); break;
      case Op::Dict: {
        const Items items = pop_to_mark();
        push(Dict{});
        assign(items);
        break;
      }
      case Op::SetItem: assign(pop_many(2)); break;
      case Op::SetItems: assign(pop_to_mark()); break;
      case Op::EmptySet: push(Set{}); break;
      case Op::FrozenSet: push(Set{pop_to_mark(), true}); break;
      case Op::AddItems: {
        const Items items = pop_to_mark();
        auto* set = top().as<Set>();
        if (!set || set->frozen) damaged("it adds members to something that is not a set");
        set->items.insert(set->items.end(), items.begin(), items.end());
        break;
      }
      default: return false;
    }
    return true;
  }

  bool make_object(Op op) {
    switch (op) {
      case Op::Global: stack_.push_back(read_name()); break;
      case Op::StackGlobal: {
        const Items parts = pop_many(2);
        const auto* module = parts[0]->as<Text>();
        const auto* qualname = parts[1]->as<Text>();
        if (!module || !qualname) damaged("a class is named by something that is not text");
        spend_on_copy(module->utf8.size() + qualname->utf8.size());
        push(python3_name(module->utf8, qualname->utf8));
        break;
      }
      case Op::Reduce: construct_from_stack(Construction::Call, nullptr); break;
      case Op::NewObj: construct_from_stack(Construction::New, nullptr); break;
      case Op::NewObjEx: construct_from_stack(Construction::New, pop()); break;
      case Op::Inst: {
        Node* type = read_name();
        instantiate(type, pop_to_mark());
        break;
      }
      case Op::Obj: {
        const Items items = pop_to_mark();
        if (items.empty()) damaged("an instance has no class");
        instantiate(items.front(), {items.begin() + 1, items.end()});
        break;
      }
      case Op::Build: build(pop()); break;
      case Op::PersId: push_persistent(*graph_.text(input_.line())); break;
      case Op::BinPersId: push_persistent(*pop()); break;
      case Op::Ext1:
      case Op::Ext2:
      case Op::Ext4:
        throw FormatError(
            "the pickle names a class by an extension code, which only the program "
            "that wrote it can resolve");
      case Op::NextBuffer:
        throw FormatError("the pickle refers to out-of-band buffers, which are not in the file");
      default: return false;
    }
    return true;
  }

  bool move_values(Op op) {
    switch (op) {
      case Op::Proto:
        if (const int protocol = input_.number<std::uint8_t>(); protocol > kHighestPickleProtocol) {
          throw FormatError(fmt::format("pickle protocol {} is not supported", protocol));
        }
        break;
      case Op::Frame: input_.number<std::uint64_t>(); break;
      case Op::ReadOnlyBuffer: break;
      case Op::Mark: marks_.push_back(stack_.size()); break;
      case Op::PopMark: pop_to_mark(); break;
      case Op::Pop: discard(); break;
      case Op::Dup: push_again(top()); break;
      case Op::Memoize: memoize(memo_.size()); break;
      case Op::BinPut: memoize(input_.number<std::uint8_t>()); break;
      case Op::LongBinPut: memoize(input_.number<std::uint32_t>()); break;
      case Op::Put: memoize(decimal_index()); break;
      case Op::BinGet: recall(input_.number<std::uint8_t>()); break;
      case Op::LongBinGet: recall(input_.number<std::uint32_t>()); break;
      case Op::Get: recall(decimal_index()); break;
      default: return false;
    }
    return true;
  }

  [[noreturn]] void damaged(std::string_view why) const {
    throw CorruptError(fmt::format("the pickle is damaged at byte {}: {}", input_.position(), why));
  }

  Op next_op() { return static_cast<Op>(input_.number<std::uint8_t>()); }
  std::uint64_t consumed() const { return input_.position() - start_; }

  template <class Length>
  std::string counted() {
    return input_.bytes(input_.number<Length>());
  }

  template <class T>
  void push(T value) {
    stack_.push_back(recycler_.add(std::move(value)));
  }

  template <class T>
  void push_shared(Node*& shared, T value) {
    if (!shared) recycler_.note_shared(*(shared = graph_.add(std::move(value))));
    stack_.push_back(shared);
  }

  bool is_long(std::uint64_t size) const {
    return size >= LongStrings::kShortest && hooks_.long_strings;
  }

  void push_bytes(std::uint64_t size, bool is_mutable) {
    push(Bytes{is_long(size) ? "" : input_.bytes(size), is_mutable});
    if (is_long(size)) hooks_.long_strings->take_bytes(top(), input_, size);
  }

  void push_text(std::uint64_t size) {
    const Name* callee = is_long(size) && !stack_.empty() ? stack_.back()->as<Name>() : nullptr;
    const bool spells_bytes = callee && callee->is("_codecs", "encode");
    push(Text{spells_bytes ? "" : input_.bytes(size)});
    if (spells_bytes) hooks_.long_strings->take_text(top(), input_, size);
  }

  // The budget for a shared string goes by its length.
  void push_again(Node& node) {
    if (hooks_.long_strings) hooks_.long_strings->fill(node);
    recycler_.note_shared(node);
    stack_.push_back(&node);
  }

  void push_integer(std::string bytes) {
    if (const auto small = narrow_integer(bytes)) return push(*small);
    // Redundant sign bytes go, so that equal integers are equal nodes.
    while (bytes.back() == ((bytes[bytes.size() - 2] & 0x80) != 0 ? '\xff' : '\0'))
      bytes.pop_back();
    push(BigInt{std::move(bytes)});
  }

  void push_decimal(std::string_view digits) {
    if (digits == "00" || digits == "01") return push(digits == "01");
    if (digits.ends_with('L')) digits.remove_suffix(1);
    push_integer(parse_decimal(digits));
  }

  void push_persistent(Node& id) {
    if (!hooks_.persistent_load) {
      throw FormatError("the pickle refers to data outside itself",
                        "If it is the data.pkl of a checkpoint, open the whole checkpoint");
    }
    stack_.push_back(hooks_.persistent_load(id));
    if (top().is<Tensor>()) recycler_.release(id, input_);
  }

  std::size_t above_mark() const { return stack_.size() - (marks_.empty() ? 0 : marks_.back()); }

  Node& top() {
    if (above_mark() == 0) damaged("an operand is missing");
    return *stack_.back();
  }

  Node* pop() {
    Node* node = &top();
    stack_.pop_back();
    return node;
  }

  Items pop_many(std::size_t count) {
    if (above_mark() < count) damaged("an operand is missing");
    Items items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Items pop_to_mark() {
    if (marks_.empty()) damaged("a mark is missing");
    Items items = pop_many(above_mark());
    marks_.pop_back();
    return items;
  }

  void discard() {
    if (above_mark() == 0) {
      pop_to_mark();
      return;
    }
    // A state setter is pickled as setter(object, state), whose result is dropped.
    const auto* call = pop()->as<Object>();
    if (!call || above_mark() == 0 || call->arguments().size() != 2) return;
    auto* object = top().as<Object>();
    if (object && !object->state && call->arguments()[0] == &top()) {
      object->state = call->arguments()[1];
      object->state_setter = call->callee;
    }
  }

  std::uint64_t decimal_index() {
    return static_cast<std::uint64_t>(narrow_integer(parse_decimal(input_.line())).value_or(-1));
  }

  void memoize(std::uint64_t index) {
    if (index > consumed() + 256) damaged("a memo index is out of range");
    if (index >= memo_.size()) memo_.resize(index + 1);
    const bool is_wanted = recycler_.may_be_recalled(index);
    memo_[index] = is_wanted ? &top() : nullptr;
    if (is_wanted) recycler_.note_shared(top());
  }

  void recall(std::uint64_t index) {
    if (index >= memo_.size() || !memo_[index])
      damaged("it refers to a value that it never stored");
    push_again(*memo_[index]);
  }

  Node* read_name() {
    const std::string module = input_.line();
    return graph_.add(python3_name(module, input_.line()));
  }

  void append(const Items& items) {
    auto* list = top().as<List>();
    auto* object = top().as<Object>();
    if (!list && !object) damaged("it appends to something that is not a list");
    Items& target = list ? list->items : object->items;
    target.insert(target.end(), items.begin(), items.end());
  }

  void assign(const Items& keys_and_values) {
    auto* dict = top().as<Dict>();
    auto* object = top().as<Object>();
    if (!dict && !object) damaged("it sets an item of something that is not a dict");
    if (keys_and_values.size() % 2 != 0) damaged("a key has no value");
    Pairs& target = dict ? dict->pairs : object->pairs;
    for (std::size_t i = 0; i < keys_and_values.size(); i += 2) {
      // A key is compared and copied at each use, though a shared one is stored once.
      spend_on_copy(long_length(*keys_and_values[i]));
      target.emplace_back(keys_and_values[i], keys_and_values[i + 1]);
    }
  }

  void construct_from_stack(Construction construction, Node* kwargs) {
    Node* args = pop();
    construct({construction, pop(), args, kwargs});
  }

  void construct(Object call) {
    if (!call.callee->is<Name>() && !call.callee->is<Object>()) {
      damaged("it calls something that is not a class or function");
    }
    if (!call.args->is<Tuple>() || (call.kwargs && !call.kwargs->is<Dict>())) {
      damaged("a call has malformed arguments");
    }
    // Every tensor has one of these for its hooks, and every module a dozen.
    if (call.construction == Construction::Call && call.arguments().empty() && call.callee_name() &&
        call.callee_name()->is("collections", "OrderedDict")) {
      return push(Dict{.ordered = true});
    }
    Node& args = *call.args;
    push(std::move(call));
    simplify(top());
    const auto* tensor = top().as<Tensor>();
    if (tensor && tensor->parts.empty() && !tensor->attributes) recycler_.release(args, input_);
  }

  // Python 2's old-style classes.
  void instantiate(Node* type, Items args) {
    const Construction construction = args.empty() ? Construction::New : Construction::Call;
    construct({construction, type, graph_.add(Tuple{std::move(args)})});
  }

  void build(Node* state) {
    auto* dict = top().as<Dict>();
    auto* object = top().as<Object>();
    if (dict && dict->ordered && !dict->attributes && state->is<Dict>()) {
      dict->attributes = state;
    } else if (object && !object->state) {
      object->state = state;
      simplify(top());
    } else if (!top().is<Tensor>() || !hooks_.set_tensor_state ||
               !hooks_.set_tensor_state(*top().as<Tensor>(), *state)) {
      throw FormatError(
          "the pickle sets the state of a class, of a plain value, or of one object "
          "twice, which no ordinary pickle does");
    }
  }

  void spend_on_copy(std::uint64_t bytes) {
    Budget& budget = hooks_.budget ? *hooks_.budget : own_budget_;
    budget.spend(bytes, "the copies that its pickle makes of shared values");
  }

  // No call is simplified by a string that lies further back.
  void fill_first_arguments(const Object& call) {
    constexpr std::size_t kFirst = 8;
    if (is_numpy(call.callee_name(), "_frombuffer")) return;
    for (Node* argument :
         std::span(call.arguments()).first(std::min(kFirst, call.arguments().size())))
      hooks_.long_strings->fill(*argument);
  }

  void simplify(Node& node) {
    if (hooks_.long_strings && !hooks_.long_strings->held().empty()) {
      if (const std::uint64_t size = hooks_.long_strings->encode(node)) return spend_on_copy(size);
      fill_first_arguments(*node.as<Object>());
    }
    spend_on_copy(simplify_python_type(node, graph_));
    if (hooks_.simplify && node.is<Object>()) hooks_.simplify(node);
  }

  Cursor& input_;
  Graph& graph_;
  const PickleHooks& hooks_;
  std::uint64_t start_;
  Budget own_budget_;
  Recycler recycler_;
  Items stack_;
  std::vector<std::size_t> marks_;
  Items memo_;
  Node* none_ = nullptr;
  Node* true_ = nullptr;
  Node* false_ = nullptr;
  Node* empty_tuple_ = nullptr;
  std::array<Node*, 256> small_integers_{};
};

}  // namespace

Node* read_pickle(Cursor& input, Graph& graph, const PickleHooks& hooks) {
  return PickleMachine(input, graph, hooks).run();
}

}  // namespace tensorkeep
