"""Runs under unittest and under pytest."""

import os
import sys
import unittest

from hangless.testing import RanksTestCase


class Sums(RanksTestCase):
    backend = "gloo"

    @classmethod
    def setUpClass(cls):
        import torch.distributed as dist

        cls.dist = dist
        cls.rank = dist.get_rank()

    def tearDown(self):
        self.dist.barrier()

    def test_1_fails(self):
        self.assertEqual(self.rank, 0)
        self.dist.recv(sys.modules["torch"].zeros(1), 1)

    def test_2_passes(self):
        print("size", self.dist.get_world_size())
        self.assertEqual((os.environ["RANK"], os.environ["WORLD_SIZE"]), (str(self.rank), "2"))

    def test_3_skips(self):
        self.skipTest("called")

    @unittest.expectedFailure
    def test_4_expected(self):
        self.assertEqual(self.rank, 0)

    def test_5_subtest(self):
        with self.subTest(part=1):
            raise KeyError("inner")


if __name__ == "__main__":
    unittest.main(verbosity=2)
