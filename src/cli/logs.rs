//! The flags that choose and judge the records of request logs.
