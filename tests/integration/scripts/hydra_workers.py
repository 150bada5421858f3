"""A Hydra app that changes folder, compiles its model and loads data in worker processes."""

import hydra
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


class Rows(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.from_numpy(np.full(4, np.nan if index == 2 else 1, np.float32))


@hydra.main(version_base=None)
def main(config):
    model = torch.compile(torch.nn.Linear(4, 1), fullgraph=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in DataLoader(Rows(), num_workers=1, multiprocessing_context=config.start):
        model(batch).sum().backward()
        optimizer.step()


if __name__ == "__main__":
    main()
