// Takes the arguments of a call from Python, and turns exceptions into Python's.
#pragma once

#include <Python.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <system_error>

#include "collectives.h"

namespace dpl {

struct PythonError {};  // the Python exception is already set

// Py_RETURN_NONE from the headers of Python 3.12 takes no reference, which 3.11 would run out of.
inline PyObject* none() { return Py_NewRef(Py_None); }

template <class T>
T checked(T value) {
  if (value == static_cast<T>(-1) && PyErr_Occurred()) throw PythonError{};
  return value;
}

struct Release {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};
using Reference = std::unique_ptr<PyObject, Release>;

inline Reference owned(PyObject* result) {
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

// The calls of tensor_lists.cpp.
extern PyMethodDef tensor_list_methods[];

}  // namespace dpl
