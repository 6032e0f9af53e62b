"""A metric. With `merge`, it can use every worker and rank.

To export it, name it in `metrics/__init__.py`.
"""


class Largest:
    def reset(self):
        self.value = float("-inf")

    def update(self, output, target):
        self.value = max(self.value, float(output.max()))

    def merge(self, other):
        self.value = max(self.value, other.value)

    def compute(self):
        return self.value
