"""torch's MultiProcContinuousTest, which keeps its ranks."""

import unittest

import workload
from torch.testing._internal.common_distributed import MultiProcContinuousTest


class Cases(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "gloo"


workload.add_cases(Cases)

if __name__ == "__main__":
    unittest.main(defaultTest="Cases")
