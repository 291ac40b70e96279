"""nnU-Net's own command predicts 25 classes in a CT."""

import sys

from journal import Journal
from nnunetv2.inference.predict_from_raw_data import predict_entry_point_modelfolder

if __name__ == "__main__":
    journal = Journal()
    folders = ["-i", journal.data / "nnunet/images", "-o", journal.out, "-m", journal.data / "nnunet/model"]
    sys.argv[1:] = [*map(str, folders), "-f", "0", "-device", "cpu", "--disable_tta"]
    predict_entry_point_modelfolder()
    journal.close()
