"""torchrun, but that its stores listen on loopback. By themselves they take every interface."""

import socket

import torch.distributed as dist


class LoopbackStore(dist.TCPStore):
    def __init__(self, host_name, port, world_size=None, is_master=False, *args, **kwargs):
        if is_master:
            listener = socket.create_server(("127.0.0.1", port))
            port, kwargs["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        super().__init__(host_name, port, world_size, is_master, *args, **kwargs)


if __name__ == "__main__":
    dist.TCPStore = LoopbackStore

    from torch.distributed.run import main

    main()
