# make_packages.py fills in each name between at signs, and lays the files out in a folder of this name.
Name:           condor-gpu-monitor
Version:        @VERSION@
Release:        @RELEASE@
Summary:        @SUMMARY@
License:        Apache-2.0 AND BSD-2-Clause AND BSD-3-Clause AND MIT
Group:          System/Monitoring
Packager:       @PACKAGER@
BuildArch:      noarch
AutoReqProv:    no

Requires:       /usr/bin/python3
# EL8's python3 is 3.6.
Requires:       (python3 >= 3.9 or python3.12 or python3.11 or python39)
# A GPU machine without HTCondor needs neither it nor its bindings.
Requires:       (python3-condor if condor)
Conflicts:      condor < @CONDOR@
# With the same line in the reports' package, dnf puts both in place of the one that had everything.
Obsoletes:      condor-gpu-monitor < 0.3.0
Requires(post): coreutils findutils grep sed
Requires(preun): coreutils findutils grep
@BUNDLED@

%global hook /usr/libexec/%{name}/hook

%description
@DESCRIPTION@

%prep

%build

%install
cp -al %{_sourcedir}/%{name}/. %{buildroot}

%post
if [ "$1" = 1 ]; then %{hook} install; fi

# Only now have the old version's files gone.
%postun
if [ "$1" != 0 ]; then %{hook} upgrade; fi

%posttrans
%{hook} name-missing-reports

%preun
if [ "$1" = 0 ]; then %{hook} remove; fi

# The drop-in names the courier's Python by its version, and bytecode is for one version.
%transfiletriggerpostun -- /usr/bin/python3
if [ -x %{hook} ]; then %{hook} renew; fi

%files
%license /usr/share/licenses/%{name}
%doc /usr/share/doc/%{name}
/usr/bin/condor_gpu_monitor
/usr/lib/%{name}
/usr/libexec/%{name}
/usr/lib/systemd/system/*.service
/usr/lib/sysusers.d/%{name}.conf
/usr/share/bash-completion
/usr/share/zsh
%doc /usr/share/man/man1/condor_gpu_monitor.1.gz

%changelog
* @DATE@ @PACKAGER@ - @VERSION@-@RELEASE@
- Built from the source of version @VERSION@
