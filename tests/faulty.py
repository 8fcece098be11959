"""A backend that lets a test delay, fail or spoil the calls to a real one."""

import diskvjp
from diskvjp._backends import open_backend


class Hooked(diskvjp.Backend):
    """Calls `hook(method, index)` before each call. A true result spoils a read."""

    def __init__(self, inner, hook):
        self.inner, self.hook = inner, hook
        self.location, self.concurrency = inner.location, inner.concurrency
        self.free = None

    def start_run(self, run, max_record_bytes):
        self.hook("start_run", None)
        self.inner.start_run(run, max_record_bytes)

    def write(self, run, index, data):
        self.hook("write", index)
        self.inner.write(run, index, data)

    def read(self, run, index, into):
        spoil = self.hook("read", index)
        data = self.inner.read(run, index, into)
        return data ^ 1 if spoil else data

    def delete(self, run, index):
        self.hook("delete", index)
        self.inner.delete(run, index)

    def end_run(self, run):
        self.hook("end_run", None)
        self.inner.end_run(run)

    def free_bytes(self):
        return self.free and self.free()

    def close(self):
        self.inner.close()


diskvjp.register_backend("hooked", lambda uri, options: options["backend"])


def hooked_store(uri, hook=lambda *_: None, storage_options=None, free=None, **settings):
    backend = Hooked(open_backend(uri, storage_options), hook)
    backend.free = free
    return diskvjp.open_store("hooked://", storage_options={"backend": backend}, **settings)
