# make_packages.py fills in each name between at signs, and lays the files out in a folder of this name.
Name:           condor-gpu-monitor-reports
Version:        @VERSION@
Release:        @RELEASE@
Summary:        @SUMMARY@: reports, bills and leases
License:        Apache-2.0 AND BSD-2-Clause AND BSD-3-Clause AND MIT AND MPL-2.0 AND PSF-2.0
Group:          System/Monitoring
Packager:       @PACKAGER@
# The bundled libraries are ours alone, and are for several Pythons.
AutoReqProv:    no

Requires:       condor-gpu-monitor = %{version}-%{release}
Requires:       glibc >= 2.28
Requires:       libstdc++.so.6()(64bit)
Requires:       tzdata
Obsoletes:      condor-gpu-monitor < 0.3.0
Requires(preun): condor-gpu-monitor
@BUNDLED@

%global hook /usr/libexec/condor-gpu-monitor/hook
%global code /usr/lib/condor-gpu-monitor/condor_gpu_monitor

%description
@DESCRIPTION@

%prep

%build

%install
cp -al %{_sourcedir}/%{name}/. %{buildroot}

%post
if [ "$1" = 1 ]; then %{hook} install-reports; fi

%postun
if [ "$1" != 0 ]; then %{hook} upgrade-reports; fi

%preun
if [ "$1" = 0 ]; then %{hook} remove-reports; fi

%files
%license /usr/share/licenses/%{name}
/usr/lib/%{name}
%{code}/pool
%{code}/cli/pool
%{code}/cli/leases

%changelog
* @DATE@ @PACKAGER@ - @VERSION@-@RELEASE@
- Built from the source of version @VERSION@
