// The Python face of csrc; plugin/dpl/comm/_native.pyi lists the calls. Tensors arrive as
// addresses or through DLPack, so nothing is linked to torch. All real work runs without the GIL.
#include "python_calls.h"

#include "alarm.h"
#include "crash_hold.h"

namespace dpl {
namespace {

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

namespace calls {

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

PyObject* hold_crashes_in(Arguments& args) {
  const char* code = args.address();
  dpl::hold_crashes_in(code, static_cast<unsigned>(args.number()));
  return none();
}

PyObject* holds_crash(Arguments&) { return PyBool_FromLong(dpl::holds_crash()); }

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

PyMethodDef methods[] = {
    CALL(instruction_sets), CALL(instruction_set), CALL(use_instruction_set),
    CALL(squared_norms), CALL(checksums), CALL(mark_rows),
    CALL(scale), CALL(combine), CALL(pack), CALL(unpack),
    CALL(segment_bytes), CALL(attach), CALL(mark_background_thread),
    CALL(agree), CALL(agree_and_allreduce), CALL(allreduce), CALL(reduce_scatter), CALL(allgather),
    CALL(news_count), CALL(announce_news), CALL(await_news), CALL(set_alarm),
    CALL(hold_crashes_in), CALL(holds_crash),
    {nullptr, nullptr, 0, nullptr},
};

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_native", nullptr, -1, methods, nullptr, nullptr, nullptr, nullptr,
};

}  // namespace
}  // namespace dpl

PyMODINIT_FUNC PyInit__native() {
  PyObject* module = PyModule_Create(&dpl::definition);
  if (module && PyModule_AddFunctions(module, dpl::tensor_list_methods) < 0) Py_CLEAR(module);
  return module;
}
