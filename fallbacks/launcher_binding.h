// Follows launcher.h, and makes a kernel a Python function. A call through ctypes would cost half as much as the launch.

// `state` holds the kernel's address, a byte for each word that says whether it is real, and torch's functions for the
// current device and its stream.
static PyObject* flexind_call(PyObject* state, PyObject* const* values, Py_ssize_t count) {
  PyObject* reals = PyTuple_GET_ITEM(state, 1);
  if (count != PyBytes_GET_SIZE(reals))
    return PyErr_Format(PyExc_TypeError, "a launch takes %zd values, not %zd", PyBytes_GET_SIZE(reals), count);
  flexind_word words[FLEXIND_MAX_VALUES];
  for (Py_ssize_t i = 0; i < count; i++) {
    const int failed = PyBytes_AS_STRING(reals)[i] ? (words[i].real = PyFloat_AsDouble(values[i])) == -1
                                                   : (words[i].integer = PyLong_AsLongLong(values[i])) == -1;
    if (failed && PyErr_Occurred()) return NULL;
  }
  PyObject* index = PyObject_CallNoArgs(PyTuple_GET_ITEM(state, 2));
  if (!index) return NULL;
  PyObject* handle = PyObject_CallOneArg(PyTuple_GET_ITEM(state, 3), index);
  const int32_t device = PyLong_AsLong(index);
  Py_DECREF(index);
  if (!handle) return NULL;
  void* stream = PyLong_AsVoidPtr(handle);
  Py_DECREF(handle);
  flexind_kernel* kernel = PyLong_AsVoidPtr(PyTuple_GET_ITEM(state, 0));
  // A launch blocks while the stream's queue is full.
  PyThreadState* thread = PyEval_SaveThread();
  const int32_t status = flexind_launch(kernel, words, device, stream);
  PyEval_RestoreThread(thread);
  if (status) return PyErr_Format(PyExc_RuntimeError, "%s", flexind_error());
  Py_RETURN_NONE;
}

PyObject* flexind_bind(PyObject* state) {
  static PyMethodDef definition = {"flexind_launch", (PyCFunction)(void*)flexind_call, METH_FASTCALL};
  return PyCFunction_New(&definition, state);
}
