//! Decant as its README installs it: the image, under real kubelets, behind a real Service.
//!
//! `make test-nodes` runs these one at a time in one [`World`], and each leaves it healthy. KubeVirt
//! is the sandbox's stand-in, whose launcher pods are real here.

mod hosts;
mod install;
mod patching;
mod reboot;
mod world;
