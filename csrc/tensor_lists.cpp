// Does for a whole list of tensors what a loop in Python would do at every step. Between torch's
// own work the caches are cold, so such a loop costs as much as the reduction of a small model.
#include "python_calls.h"
#include "tensor_view.h"

namespace dpl {
namespace {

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
  return owned(PyObject_GetAttr(tensor, name)).get() == Py_True;
}

Reference gradient_of(PyObject* parameter) {
  static PyObject* const name = PyUnicode_InternFromString("grad");
  return owned(PyObject_GetAttr(parameter, name));
}

PyObject* item_of(PyObject* list, Py_ssize_t index) {
  PyObject* item = PyList_GetItem(list, index);
  if (item == nullptr) throw PythonError{};
  return item;
}

Reference call(PyObject* function, PyObject* argument) {
  return owned(PyObject_CallFunctionObjArgs(function, argument, nullptr));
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

// As form_of, but the digest also changes when a tensor moves to other memory.
PyObject* places_of(Arguments& args) {
  Form form;
  const bool described = view_each(args.object(), [&](PyObject*, const TensorView* view) {
    if (view == nullptr) throw std::invalid_argument("None is no tensor");
    form.add(*view);
    form.add_object(view->address());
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

// Autograd's hook for each parameter. It calls Python only where there is more to do than to count.
PyObject* count_gradient(Arguments& args) {
  PyObject *of_pass = args.object(), *hook = args.object(), *parameter = args.object();
  if (checked(PyList_Size(of_pass)) > 0) {
    const Reference key = owned(PyLong_FromVoidPtr(parameter));
    const Reference tally(Py_XNewRef(PyDict_GetItem(PyList_GetItem(of_pass, 0), key.get())));
    if (!tally) return none();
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

// All that a full bucket must know of its gradients, in one visit. See train/gradients/edits.py.
PyObject* read_gradients(Arguments& args) {
  PyObject *parameters = args.object(), *newest = args.object(), *plain_class = args.object();
  PyObject *version_of = args.object(), *storage_of = args.object(), *users_of = args.object();
  const size_t users_if_unshared = args.number();
  const Py_ssize_t count = checked(PyList_Size(parameters));
  const Reference gradients = owned(PyList_New(count)), versions = owned(PyList_New(count));
  bool is_shared = false;
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* parameter = PyList_GetItem(parameters, i);
    PyObject* gradient = gradient_of(parameter).release();
    PyList_SetItem(gradients.get(), i, gradient);
    const bool is_plain = reinterpret_cast<PyObject*>(Py_TYPE(gradient)) == plain_class;
    if (!is_plain || requires_grad(gradient)) return none();
    const Reference storage(PyObject_CallFunctionObjArgs(storage_of, gradient, nullptr));
    if (!storage) {  // a sparse tensor has none
      PyErr_Clear();
      return none();
    }
    const size_t users = checked(PyLong_AsSize_t(call(users_of, storage.get()).get()));
    is_shared |= parameter != newest && users > users_if_unshared;
    PyList_SetItem(versions.get(), i, call(version_of, gradient).release());
  }
  return PyTuple_Pack(3, gradients.get(), versions.get(), is_shared ? Py_True : Py_False);
}

// Gives the gradients the plain class. Says if any had lost its class, its version or its parameter.
PyObject* end_watch(Arguments& args) {
  PyObject *parameters = args.object(), *gradients = args.object(), *versions = args.object();
  PyObject *watched_class = args.object(), *plain_class = args.object(), *version_of = args.object();
  static PyObject* const class_name = PyUnicode_InternFromString("__class__");
  bool is_edited = false;
  for (Py_ssize_t i = 0, count = checked(PyList_Size(gradients)); i < count; ++i) {
    PyObject* gradient = item_of(gradients, i);
    is_edited |= reinterpret_cast<PyObject*>(Py_TYPE(gradient)) != watched_class;
    checked(PyObject_SetAttr(gradient, class_name, plain_class));
    const Reference version = call(version_of, gradient);
    is_edited |= checked(PyObject_RichCompareBool(version.get(), item_of(versions, i), Py_NE)) != 0;
    is_edited |= gradient_of(item_of(parameters, i)).get() != gradient;
  }
  return PyBool_FromLong(is_edited);
}

// `values` is a list with one for each object, or else the value for all.
PyObject* set_each(Arguments& args) {
  PyObject *objects = args.object(), *name = args.object(), *values = args.object();
  for (Py_ssize_t i = 0, count = checked(PyList_Size(objects)); i < count; ++i) {
    PyObject* value = PyList_Check(values) ? item_of(values, i) : values;
    checked(PyObject_SetAttr(PyList_GetItem(objects, i), name, value));
  }
  return none();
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

// A digest of which objects some containers hold: a dict's values, or any other iterable's items.
// For each of `owners` it also takes in which dict holds that object's attributes.
PyObject* identities_of(Arguments& args) {
  PyObject *containers = args.object(), *owners = args.object();
  // Hundreds of objects, and none in the cache: this way their misses overlap.
  for (PyObject* list : {containers, owners}) {
    for (Py_ssize_t i = 0, count = checked(PyList_Size(list)); i < count; ++i) {
      __builtin_prefetch(PyList_GetItem(list, i));
    }
  }
  Form form;
  for (Py_ssize_t i = 0, count = checked(PyList_Size(containers)); i < count; ++i) {
    PyObject *container = PyList_GetItem(containers, i), *value;
    if (PyDict_Check(container)) {
      for (Py_ssize_t at = 0; PyDict_Next(container, &at, nullptr, &value);) form.add_object(value);
    } else {
      const Reference items = owned(PyObject_GetIter(container));
      while (const Reference item{PyIter_Next(items.get())}) form.add_object(item.get());
      if (PyErr_Occurred()) throw PythonError{};
    }
    form.add_none();
  }
  for (Py_ssize_t i = 0, count = checked(PyList_Size(owners)); i < count; ++i) {
    form.add_object(owned(PyObject_GenericGetDict(PyList_GetItem(owners, i), nullptr)).get());
  }
  return PyLong_FromUnsignedLongLong(form.digest());
}

}  // namespace calls
}  // namespace

PyMethodDef tensor_list_methods[] = {
    CALL(use_exchange_table), CALL(stream_of), CALL(form_of), CALL(places_of), CALL(sample_of),
    CALL(can_overwrite), CALL(count_gradient), CALL(read_gradients), CALL(end_watch), CALL(set_each),
    CALL(identities_of),
    {nullptr, nullptr, 0, nullptr},
};

}  // namespace dpl
