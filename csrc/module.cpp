// The Python face of csrc; plugin/dpl/comm/_native.pyi lists the calls. Tensors arrive as
// addresses or through DLPack, so nothing is linked to torch. All real work runs without the GIL.
#include <Python.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <system_error>

#include "alarm.h"
#include "collectives.h"
#include "tensor_view.h"

namespace dpl {
namespace {

struct PythonError {};  // the Python exception is already set

// Py_RETURN_NONE from the headers of Python 3.12 takes no reference, which 3.11 would run out of.
PyObject* none() { return Py_NewRef(Py_None); }

template <class T>
T checked(T value) {
  if (value == static_cast<T>(-1) && PyErr_Occurred()) throw PythonError{};
  return value;
}

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

Reference owned(PyObject* result) {
  if (result == nullptr) throw PythonError{};
  return Reference(result);
}

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

template <class Work>
auto without_gil(Work work) {
  WithoutGil released;
  return work();
}

// Takes a call's positional arguments one after the other.
class Arguments {
 public:
  Arguments(PyObject* const* items, Py_ssize_t count) : next_(items), end_(items + count) {}

  PyObject* object() {
    if (next_ == end_) throw std::invalid_argument("too few arguments");
    return *next_++;
  }
  size_t number() { return checked(PyLong_AsSize_t(object())); }
  double real() { return checked(PyFloat_AsDouble(object())); }
  bool flag() { return checked(PyObject_IsTrue(object())); }
  char* address() { return reinterpret_cast<char*>(number()); }

  std::string bytes() {
    char* data;
    Py_ssize_t length;
    checked(PyBytes_AsStringAndSize(object(), &data, &length));
    return {data, static_cast<size_t>(length)};
  }

  template <class Enum>
  Enum choice() {
    const size_t code = number();
    if (code >= static_cast<size_t>(Enum::count)) throw std::invalid_argument("unknown code");
    return static_cast<Enum>(code);
  }

  // Two lists of equal length, visited in pairs.
  template <class Visitor>
  void pairs(Visitor visit) {
    PyObject *firsts = object(), *seconds = object();
    const Py_ssize_t count = checked(PyList_Size(firsts));
    if (checked(PyList_Size(seconds)) != count) throw std::invalid_argument("unequal lists");
    for (Py_ssize_t i = 0; i < count; ++i) {
      const size_t first = checked(PyLong_AsSize_t(PyList_GetItem(firsts, i)));
      visit(first, checked(PyLong_AsSize_t(PyList_GetItem(seconds, i))));
    }
  }

  TensorList stream() {
    TensorList stream;
    pairs([&](size_t at, size_t bytes) { stream.append(reinterpret_cast<char*>(at), bytes); });
    return stream;
  }

  Range range_in(const TensorList& stream) { return within(stream, {number(), number()}); }

  std::vector<Range> owned_in(const TensorList& stream, const Segment& segment) {
    std::vector<Range> owned;
    pairs([&](size_t begin, size_t end) { owned.push_back(within(stream, {begin, end})); });
    if (owned.size() != static_cast<size_t>(segment.size)) {
      throw std::invalid_argument("each rank needs one range");
    }
    return owned;
  }

  Arithmetic arithmetic() {
    PyObject *tuple = object(), *items[5];
    for (int i = 0; i < 5; ++i) {
      if ((items[i] = PyTuple_GetItem(tuple, i)) == nullptr) throw PythonError{};
    }
    Arguments fields(items, 5);
    return {fields.choice<Type>(), fields.choice<Op>(), fields.real(), fields.real(), fields.flag()};
  }

  Segment& segment() {
    void* pointer = PyCapsule_GetPointer(object(), "dpl.Segment");
    if (pointer == nullptr) throw PythonError{};
    return *static_cast<Segment*>(pointer);
  }

 private:
  static Range within(const TensorList& stream, Range range) {
    if (range.begin > range.end || range.end > stream.bytes()) {
      throw std::invalid_argument("a range lies outside the tensors");
    }
    return range;
  }

  PyObject* const* next_;
  PyObject* const* const end_;
};

template <class Values, class Convert>
PyObject* to_list(const Values& values, Convert convert) {
  PyObject* list = PyList_New(values.size());
  for (size_t i = 0; list != nullptr && i < values.size(); ++i) {
    PyObject* item = convert(values[i]);
    if (item == nullptr || PyList_SetItem(list, i, item) < 0) Py_CLEAR(list);
  }
  return list;
}

template <class Measure, class Convert>
PyObject* measure_each(Arguments& args, Measure measure, Convert convert) {
  std::vector<std::pair<const char*, size_t>> tensors;
  args.pairs([&](size_t at, size_t bytes) {
    tensors.emplace_back(reinterpret_cast<const char*>(at), bytes);
  });
  std::vector<decltype(measure(nullptr, 0))> results;
  without_gil([&] {
    for (auto [data, bytes] : tensors) results.push_back(measure(data, bytes));
  });
  return to_list(results, convert);
}

const ExchangeTable* exchange = nullptr;

// Calls visit(object, view) for each item of a list, with a null view for None. Returns false as
// soon as `visit` does, or at a tensor that DLPack cannot describe, such as a sparse one.
template <class Visitor>
bool view_each(PyObject* list, Visitor visit) {
  if (exchange == nullptr) return false;
  for (Py_ssize_t i = 0, count = checked(PyList_Size(list)); i < count; ++i) {
    PyObject* item = PyList_GetItem(list, i);
    TensorView view;
    if (item != Py_None && exchange->view_of(item, &view) != 0) {
      PyErr_Clear();
      return false;
    }
    if (!visit(item, item == Py_None ? nullptr : &view)) return false;
  }
  return true;
}

bool requires_grad(PyObject* tensor) {
  static PyObject* const name = PyUnicode_InternFromString("requires_grad");
  PyObject* answer = PyObject_GetAttr(tensor, name);
  if (answer == nullptr) throw PythonError{};
  Py_DECREF(answer);  // True and False outlive this
  return answer == Py_True;
}

namespace calls {

PyObject* use_exchange_table(Arguments& args) {
  void* pointer = PyCapsule_GetPointer(args.object(), "dlpack_exchange_api");
  if (pointer == nullptr) throw PythonError{};
  const auto* table = static_cast<const ExchangeTable*>(pointer);
  if (table->major == 1 && table->view_of != nullptr) exchange = table;
  return none();
}

PyObject* stream_of(Arguments& args) {
  std::vector<size_t> addresses, lengths;
  const bool described = view_each(args.object(), [&](PyObject*, const TensorView* view) {
    if (view == nullptr) throw std::invalid_argument("None is no tensor");
    addresses.push_back(reinterpret_cast<size_t>(view->address()));
    lengths.push_back(view->bytes());
    return true;
  });
  if (!described) return none();
  return Py_BuildValue("NN", to_list(addresses, PyLong_FromSize_t),
                       to_list(lengths, PyLong_FromSize_t));
}

PyObject* form_of(Arguments& args) {
  Form form;
  const bool described = view_each(args.object(), [&](PyObject*, const TensorView* view) {
    view ? form.add(*view) : form.add_none();
    return true;
  });
  if (!described) return none();
  return PyLong_FromUnsignedLongLong(form.digest());
}

PyObject* sample_of(Arguments& args) {
  Form form;
  const bool described = view_each(args.object(), [&](PyObject*, const TensorView* view) {
    view ? form.add_sample(*view) : form.add_none();
    return true;
  });
  if (!described) return none();
  return PyLong_FromUnsignedLongLong(form.digest());
}

// Autograd's hook for each parameter. Between autograd's own work the caches are cold, so a hook in
// Python costs microseconds. This one calls it only where there is more to do than to count.
PyObject* count_gradient(Arguments& args) {
  PyObject *tallies = args.object(), *hook = args.object(), *parameter = args.object();
  const Reference key = owned(PyLong_FromVoidPtr(parameter));
  const Reference tally(Py_XNewRef(PyDict_GetItem(tallies, key.get())));
  if (tally.get() == Py_None) return none();
  if (tally) {
    PyObject *missing, *streams, *current_stream;
    if (!PyArg_UnpackTuple(tally.get(), "tally", 3, 3, &missing, &streams, &current_stream)) {
      throw PythonError{};
    }
    const Reference stream = owned(PyObject_CallNoArgs(current_stream));
    if (checked(PyDict_Contains(streams, stream.get())) && checked(PySet_Size(missing)) > 1) {
      checked(PySet_Discard(missing, key.get()));
      return none();
    }
  }
  return PyObject_CallFunctionObjArgs(hook, parameter, nullptr);
}

PyObject* can_overwrite(Arguments& args) {
  std::vector<std::pair<char*, size_t>> runs;
  const bool plain = view_each(args.object(), [&](PyObject* tensor, const TensorView* view) {
    if (view == nullptr) return true;
    if (view->bytes() > 0) runs.emplace_back(view->address(), view->bytes());
    // DLPack does not show whether a complex tensor is a conjugate view.
    return view->is_dense() && !view->is_complex() && !requires_grad(tensor);
  });
  std::sort(runs.begin(), runs.end());
  const auto overlap = [](auto low, auto high) { return low.first + low.second > high.first; };
  return PyBool_FromLong(plain && std::adjacent_find(runs.begin(), runs.end(), overlap) == runs.end());
}

PyObject* instruction_sets(Arguments&) {
  return to_list(dpl::instruction_sets(), [](auto& s) { return PyUnicode_FromString(s.c_str()); });
}

PyObject* instruction_set(Arguments&) { return PyUnicode_FromString(dpl::instruction_set().c_str()); }

PyObject* use_instruction_set(Arguments& args) {
  const char* name = PyUnicode_AsUTF8AndSize(args.object(), nullptr);
  if (name == nullptr) throw PythonError{};
  dpl::use_instruction_set(name);
  return none();
}

PyObject* squared_norms(Arguments& args) {
  const Type type = args.choice<Type>();
  const auto norm = [&](const char* data, size_t bytes) { return squared_norm(type, data, bytes); };
  return measure_each(args, norm, PyFloat_FromDouble);
}

PyObject* checksums(Arguments& args) {
  return measure_each(args, checksum, PyLong_FromUnsignedLongLong);
}

PyObject* mark_rows(Arguments& args) {
  const char* data = args.address();
  const size_t rows = args.number(), row_bytes = args.number();
  char* marks = args.address();
  without_gil([&] { dpl::mark_rows(data, rows, row_bytes, marks); });
  return none();
}

PyObject* scale(Arguments& args) {
  const Type type = args.choice<Type>();
  const TensorList stream = args.stream();
  const double factor = args.real(), divisor = args.real();
  without_gil([&] {
    stream.walk({0, stream.bytes()}, [&](char* data, size_t, size_t run) {
      reduce({type, Op::sum, &data, &factor, 1, divisor, data, run, false});
    });
  });
  return none();
}

PyObject* combine(Arguments& args) {
  const Type type = args.choice<Type>();
  const Op op = args.choice<Op>();
  char* const sources[] = {args.address(), args.address()};
  const size_t bytes = args.number();
  const double weights[] = {1, 1};
  without_gil([&] { reduce({type, op, sources, weights, 2, 1, sources[1], bytes, false}); });
  return none();
}

PyObject* pack(Arguments& args) {
  const TensorList stream = args.stream();
  const Range range = args.range_in(stream);
  char* flat = args.address();
  without_gil([&] { stream.read(range, flat); });
  return none();
}

PyObject* unpack(Arguments& args) {
  const TensorList stream = args.stream();
  const Range range = args.range_in(stream);
  const char* flat = args.address();
  without_gil([&] { stream.write(range, flat); });
  return none();
}

PyObject* segment_bytes(Arguments& args) {
  const int size = static_cast<int>(args.number());
  return PyLong_FromSize_t(Segment::bytes_for(size, args.number()));
}

PyObject* attach(Arguments& args) {
  const int fd = args.number(), rank = args.number(), size = args.number();
  const size_t stage_bytes = args.number();
  const bool oversubscribed = args.flag();
  if (rank >= size || stage_bytes / size < 64) throw std::invalid_argument("bad segment layout");
  const std::shared_ptr<PyObject> callback(Py_NewRef(args.object()), Py_DecRef);
  const auto check = [callback] {
    const PyGILState_STATE state = PyGILState_Ensure();
    PyObject* result = PyErr_CheckSignals() == 0 ? PyObject_CallNoArgs(callback.get()) : nullptr;
    Py_XDECREF(result);
    PyGILState_Release(state);
    if (result == nullptr) throw PythonError{};
  };
  auto* segment = new Segment(fd, rank, size, stage_bytes, oversubscribed, check);
  return PyCapsule_New(segment, "dpl.Segment", [](PyObject* capsule) {
    delete static_cast<Segment*>(PyCapsule_GetPointer(capsule, "dpl.Segment"));
  });
}

PyObject* mark_background_thread(Arguments&) {
  dpl::mark_background_thread();
  return none();
}

PyObject* set_alarm(Arguments& args) {
  const double seconds = args.real();
  const int descriptor = static_cast<int>(args.number());
  dpl::set_alarm(seconds, descriptor, args.bytes());
  return none();
}

PyObject* agree(Arguments& args) {
  Segment& segment = args.segment();
  const uint64_t digest = args.number();
  return PyBool_FromLong(without_gil([&] { return dpl::agree(segment, digest); }));
}

PyObject* agree_and_allreduce(Arguments& args) {
  Segment& segment = args.segment();
  const uint64_t digest = args.number();
  TensorList stream;
  char* data = args.address();
  stream.append(data, args.number());
  const Arithmetic how = args.arithmetic();
  return PyBool_FromLong(
      without_gil([&] { return dpl::agree_and_allreduce(segment, digest, stream, how); }));
}

PyObject* allreduce(Arguments& args) {
  Segment& segment = args.segment();
  const TensorList stream = args.stream();
  const Arithmetic how = args.arithmetic();
  return PyFloat_FromDouble(without_gil([&] { return dpl::allreduce(segment, stream, how); }));
}

PyObject* reduce_scatter(Arguments& args) {
  Segment& segment = args.segment();
  const TensorList stream = args.stream();
  const std::vector<Range> owned = args.owned_in(stream, segment);
  const Arithmetic how = args.arithmetic();
  char* out = args.address();
  without_gil([&] { dpl::reduce_scatter(segment, stream, owned, how, out); });
  return none();
}

PyObject* allgather(Arguments& args) {
  Segment& segment = args.segment();
  const TensorList stream = args.stream();
  const std::vector<Range> owned = args.owned_in(stream, segment);
  without_gil([&] { dpl::allgather(segment, stream, owned); });
  return none();
}

PyObject* news_count(Arguments& args) { return PyLong_FromSize_t(args.segment().news().rings); }

PyObject* announce_news(Arguments& args) {
  args.segment().news().ring();
  return none();
}

PyObject* await_news(Arguments& args) {
  Futex& news = args.segment().news();
  const uint32_t seen = args.number();
  const double seconds = args.real();
  without_gil([&] { news.sleep(seen, seconds); });
  return none();
}

}  // namespace calls

template <PyObject* (*call)(Arguments&)>
PyObject* guarded(PyObject*, PyObject* const* items, Py_ssize_t count) {
  try {
    Arguments args(items, count);
    return call(args);
  } catch (const PythonError&) {
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::system_error& error) {
    PyErr_SetString(PyExc_OSError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  }
  return nullptr;
}

#define CALL(name) \
  {#name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(guarded<calls::name>)), METH_FASTCALL, nullptr}

PyMethodDef methods[] = {
    CALL(use_exchange_table), CALL(stream_of), CALL(form_of), CALL(sample_of), CALL(can_overwrite),
    CALL(count_gradient),
    CALL(instruction_sets), CALL(instruction_set), CALL(use_instruction_set),
    CALL(squared_norms), CALL(checksums), CALL(mark_rows),
    CALL(scale), CALL(combine), CALL(pack), CALL(unpack),
    CALL(segment_bytes), CALL(attach), CALL(mark_background_thread),
    CALL(agree), CALL(agree_and_allreduce), CALL(allreduce), CALL(reduce_scatter), CALL(allgather),
    CALL(news_count), CALL(announce_news), CALL(await_news), CALL(set_alarm),
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace dpl

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&dpl::definition); }
