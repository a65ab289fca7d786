"""The first process of `ckptd run`, which stands between the job and its command. It loads no library."""
